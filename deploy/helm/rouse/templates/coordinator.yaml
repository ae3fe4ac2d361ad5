{{- $coordinator := .Values.coordinator }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rouse-coordinator
spec:
  replicas: {{ .Values.coordinator.replicas }}
  {{- include "rouse.replicated" (list "rouse-coordinator" $coordinator) | nindent 2 }}
      {{- include "rouse.pod" (list .Values $coordinator) | nindent 6 }}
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
        - --dual-stack
        {{- with .Values.backend | empty | ternary .Values.namespaceSelector "" }}
        - {{ print "--namespace-selector=" . | quote }}
        {{- end }}
        {{- with include "rouse.interceptPorts" . }}
        - --intercept-ports={{ . }}
        - --intercept-via={{ $.Release.Namespace }}/rouse-intercept
        {{- end }}
        {{- if or .Values.domain (not .Values.backend) (hasPrefix "kubernetes://" .Values.backend) }}
        - --allow-hosts={space}.{{ .Values.domain | default "localhost" }}
        {{- end }}
        {{- if not (or .Values.backend (include "rouse.hasOwnGateway" .)) }}
        {{- /* A mesh may keep the coordinators away from the pods, and the filter's own probes do this job. */}}
        - --ready-check=none
        {{- end }}
        {{- with .Values.domain }}
        - --actor-url=http://{name}.{space}.{{ . }}
        {{- end }}
        {{- range .Values.allowHosts }}
        - {{ print "--allow-hosts=" . | quote }}
        {{- end }}
        {{- range .Values.coordinator.args }}
        - {{ quote . }}
        {{- end }}
        {{- $env := list }}
        {{- with .Values.valkey.urlSecret }}
        {{- $env = list (dict "name" "ROUSE_VALKEY" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "url"))) }}
        {{- end }}
        {{- if include "rouse.hasOwnValkey" . }}
        {{- $env = list (dict "name" "VALKEY_PASSWORD" "valueFrom" (dict "secretKeyRef" (dict "name" "rouse-valkey" "key" "token"))) }}
        {{- end }}
        {{ include "rouse.list" (list "env" $env $coordinator.env) }}
        {{ include "rouse.list" (list "volumeMounts" list $coordinator.volumeMounts) }}
        ports:
        - { name: grpc, containerPort: 7400 }
        - { name: admin, containerPort: 7401 }
        readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2 }
        livenessProbe: { httpGet: { path: /healthz, port: admin } }
      {{ include "rouse.list" (list "volumes" list $coordinator.volumes) }}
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
# This address stays the same, so gateways reach a replica while DNS still lists only old ones.
apiVersion: v1
kind: Service
metadata:
  name: rouse-coordinator-any
spec:
  selector: { app.kubernetes.io/name: rouse-coordinator }
  ports: [{ name: grpc, port: 7400, targetPort: grpc }]
---
{{ include "rouse.budget" "rouse-coordinator" }}
