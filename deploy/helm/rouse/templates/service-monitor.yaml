{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
{{- $jobs := list (list "rouse-coordinator" "rouse" "/metrics") }}
{{- if include "rouse.hasOwnGateway" . }}
{{- $jobs = append $jobs (list "rouse-gateway" "envoy" "/stats/prometheus") }}
{{- end }}
{{- range $jobs }}
{{- $name := print (first .) "-metrics" }}
---
# Metrics have a Service of their own, so that a load balancer for the gateway does not publish them.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: { app.kubernetes.io/name: {{ $name }}, rouse/job: {{ index . 1 }} }
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: {{ first . }} }
  ports: [{ name: metrics, port: 9090, targetPort: admin }]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ first . }}
  {{- with $monitor.labels }}
  labels: {{ toJson . }}
  {{- end }}
spec:
  # The alerts and the dashboard rely on the jobs' names.
  jobLabel: rouse/job
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }} }
  endpoints:
  - port: metrics
    path: {{ last . }}
    {{- with $monitor.interval }}
    interval: {{ . }}
    {{- end }}
{{- end }}
{{- end }}
