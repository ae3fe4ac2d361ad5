{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-gateway
spec:
  replicas: {{ $gateway.replicas }}
  {{- include "rouse.replicated" "rouse-gateway" | nindent 2 }}
      {{- include "rouse.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $gateway.maxHoldSeconds 15 }}
      containers:
      - name: envoy
        {{- include "rouse.container" (list .Values $gateway) | nindent 8 }}
        args:
        - --listen=0.0.0.0:8080
        - --admin=127.0.0.1:9900
        - --coordinator=rouse-coordinator:7400
        - --max-hold={{ $gateway.maxHoldSeconds }}s
        - {{ print "--max-memory=" $gateway.maxMemory | quote }}
        - --access-log=/dev/stdout
        - --metrics-listen=0.0.0.0:9901
        {{- with $gateway.trustedHops }}
        - --trusted-hops={{ . }}
        {{- end }}
        {{- if eq $gateway.filter "native" }}
        - --filter=native
        {{- end }}
        {{- if not .Values.backend }}
        - --directory
        {{- end }}
        {{- with .Values.domain }}
        - --host-pattern={name}.{space}.{{ . }}
        {{- end }}
        {{- range $gateway.args }}
        - {{ quote . }}
        {{- end }}
        ports:
        - { name: http, containerPort: 8080 }
        - { name: admin, containerPort: 9901 }
        # The thread that answers these stalls for seconds when thousands of addresses are new.
        readinessProbe: { httpGet: { path: /ready, port: admin }, timeoutSeconds: 30, periodSeconds: 2 }
        livenessProbe: { httpGet: { path: "/stats/prometheus?filter=^server.uptime$", port: admin }, timeoutSeconds: 30, initialDelaySeconds: 10 }
        # Envoy exits at once on SIGTERM, so held requests have to finish before it.
        lifecycle:
          preStop:
            exec:
              command: [bash, -c, "call-admin POST 9900 /healthcheck/fail; sleep {{ add $gateway.maxHoldSeconds 5 }}"]
        volumeMounts: [{ name: tmp, mountPath: /tmp }]
      volumes: [{ name: tmp, emptyDir: {} }]
---
apiVersion: v1
kind: Service
metadata:
  name: rouse-gateway
spec:
  {{- with $gateway.serviceType }}
  type: {{ . }}
  {{- end }}
  selector: { app.kubernetes.io/name: rouse-gateway }
  ports: [{ name: http, port: 80, targetPort: http }]
---
{{ include "rouse.budget" "rouse-gateway" }}
