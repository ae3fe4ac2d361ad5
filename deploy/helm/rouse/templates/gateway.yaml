{{- if include "rouse.hasOwnGateway" . }}
{{- $gateway := .Values.gateway }}
{{- $interceptPorts := include "rouse.interceptPorts" . }}
{{- if $interceptPorts }}
{{- $gateway = merge (dict "podLabels" (dict "rouse/intercepts" "true")) $gateway }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-gateway
spec:
  replicas: {{ $gateway.replicas }}
  {{- include "rouse.replicated" (list "rouse-gateway" $gateway) | nindent 2 }}
      {{- include "rouse.pod" (list .Values $gateway) | nindent 6 }}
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
        - --coordinator=rouse-coordinator-any:7400
        - --dual-stack
        {{- with $interceptPorts }}
        - --intercept-ports={{ . }}
        {{- end }}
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
        {{ include "rouse.list" (list "env" list $gateway.env) }}
        {{ include "rouse.list" (list "volumeMounts" (list (dict "name" "tmp" "mountPath" "/tmp")) $gateway.volumeMounts) }}
      {{ include "rouse.list" (list "volumes" (list (dict "name" "tmp" "emptyDir" dict)) $gateway.volumes) }}
---
apiVersion: v1
kind: Service
metadata:
  name: rouse-gateway
  {{- with $gateway.serviceAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $gateway.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  {{- with $gateway.serviceType }}
  type: {{ . }}
  {{- end }}
  selector: { app.kubernetes.io/name: rouse-gateway }
  ports: [{ name: http, port: 80, targetPort: http }]
{{- if $interceptPorts }}
---
# The coordinators copy this Service's ready pods into the EndpointSlices of intercepted Services. Its
# selector leaves out gateways from before interception was turned on.
apiVersion: v1
kind: Service
metadata:
  name: rouse-intercept
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  selector: { app.kubernetes.io/name: rouse-gateway, rouse/intercepts: "true" }
{{- end }}
---
{{ include "rouse.budget" "rouse-gateway" }}
{{- end }}
