{{- if include "rouse.hasOwnValkey" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-valkey
spec:
  # Two at once would each grant the same lease.
  replicas: 1
  strategy: { type: Recreate }
  selector: { matchLabels: { app.kubernetes.io/name: rouse-valkey } }
  template:
    metadata:
      labels: {{ merge (dict "app.kubernetes.io/name" "rouse-valkey") (.Values.valkey.podLabels | default dict) | toJson }}
      {{- with .Values.valkey.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "rouse.pod" (list .Values .Values.valkey) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
      - name: valkey
        {{- include "rouse.container" (list .Values .Values.valkey) | nindent 8 }}
        command: [valkey-server, --save, "", --requirepass, $(REDISCLI_AUTH)]
        env:
        # valkey-cli logs in with this variable too.
        - name: REDISCLI_AUTH
          valueFrom:
            secretKeyRef: { name: rouse-valkey, key: token }
        ports: [{ name: valkey, containerPort: 6379 }]
        readinessProbe: { tcpSocket: { port: valkey }, periodSeconds: 2 }
        livenessProbe: { exec: { command: [valkey-cli, -e, ping] } }
---
apiVersion: v1
kind: Service
metadata:
  name: rouse-valkey
spec:
  selector: { app.kubernetes.io/name: rouse-valkey }
  ports: [{ name: valkey, port: 6379, targetPort: valkey }]
---
# Kubernetes fills this Secret with a token, which serves as Valkey's password. So the password is
# random, lasts through upgrades, and is in no manifest. The account itself has no rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rouse-valkey
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: rouse-valkey
  annotations: { kubernetes.io/service-account.name: rouse-valkey }
type: kubernetes.io/service-account-token
{{- end }}
