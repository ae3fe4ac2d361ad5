apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-coordinator
spec:
  replicas: {{ .Values.coordinator.replicas }}
  {{- include "rouse.replicated" "rouse-coordinator" | nindent 2 }}
      {{- include "rouse.pod" . | nindent 6 }}
      automountServiceAccountToken: {{ not .Values.backend }}
      {{- if not .Values.backend }}
      serviceAccountName: rouse-coordinator
      {{- end }}
      # Above --drain-timeout.
      terminationGracePeriodSeconds: 35
      containers:
      - name: coordinator
        {{- include "rouse.container" (list .Values .Values.coordinator) | nindent 8 }}
        args:
        - serve
        - {{ .Values.backend | default (print "kubernetes://" (include "rouse.namespaces" .)) | print "--backend=" | quote }}
        {{- if include "rouse.hasOwnValkey" . | or .Values.valkey.url }}
        - {{ .Values.valkey.url | default "valkey://:$(VALKEY_PASSWORD)@rouse-valkey:6379" | print "--valkey=" | quote }}
        {{- end }}
        - --listen=0.0.0.0:7400
        - --admin-listen=0.0.0.0:7401
        - --drain-timeout=25s
        - --log-format=json
        {{- if or .Values.domain (not .Values.backend) (hasPrefix "kubernetes://" .Values.backend) }}
        - --allow-hosts={space}.{{ .Values.domain | default "localhost" }}
        {{- end }}
        {{- range .Values.allowHosts }}
        - {{ print "--allow-hosts=" . | quote }}
        {{- end }}
        {{- range .Values.coordinator.args }}
        - {{ quote . }}
        {{- end }}
        {{- with .Values.valkey.urlSecret }}
        env:
        - name: ROUSE_VALKEY
          valueFrom:
            secretKeyRef: { name: {{ quote . }}, key: url }
        {{- end }}
        {{- if include "rouse.hasOwnValkey" . }}
        env:
        - name: VALKEY_PASSWORD
          valueFrom:
            secretKeyRef: { name: rouse-valkey, key: token }
        {{- end }}
        ports:
        - { name: grpc, containerPort: 7400 }
        - { name: admin, containerPort: 7401 }
        readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2 }
        livenessProbe: { httpGet: { path: /healthz, port: admin } }
---
# Headless, so that Envoy sees each replica and checks its health itself.
apiVersion: v1
kind: Service
metadata:
  name: rouse-coordinator
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: rouse-coordinator }
  ports: [{ name: grpc, port: 7400, targetPort: grpc }, { name: admin, port: 7401, targetPort: admin }]
---
{{ include "rouse.budget" "rouse-coordinator" }}
