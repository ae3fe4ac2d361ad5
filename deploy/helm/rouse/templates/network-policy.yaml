{{- if .Values.networkPolicy.enabled }}
{{- $monitoring := printf "[{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: %q } } }]" .Values.networkPolicy.monitoring }}
{{- if include "rouse.hasOwnGateway" . }}
{{ include "rouse.policy" "rouse-gateway" }}
  - ports: [{ port: 8080 }]
  {{- with include "rouse.interceptPorts" . }}
  # The gateway itself decides which pods may call each intercepted Service.
  - ports: [{ port: {{ splitList "-" . | first }}, endPort: {{ splitList "-" . | last }} }]
  {{- end }}
  - ports: [{ port: 9901 }]
    from: {{ $monitoring }}
{{- end }}
{{- $callers := list }}
{{- if (.Values.istio).enabled }}
{{- $callers = .Values.istio.namespaces | default list }}
{{- range .Values.istio.waypoints }}{{ $callers = append $callers .namespace }}{{ end }}
{{- end }}
{{- if (.Values.envoyGateway).enabled }}
{{- $callers = concat $callers (.Values.envoyGateway.proxyNamespaces | default (list "envoy-gateway-system")) }}
{{- end }}
---
{{ include "rouse.policy" "rouse-coordinator" }}
  - ports: [{ port: 7400 }]
    from:
    - podSelector: { matchLabels: { app.kubernetes.io/name: rouse-gateway } }
    {{- if and (.Values.istio).enabled (not .Values.istio.namespaces) }}
    # Any pod may have a sidecar that runs the filter.
    - namespaceSelector: {}
    {{- else if $callers }}
    - namespaceSelector:
        matchExpressions: [{ key: kubernetes.io/metadata.name, operator: In, values: {{ uniq $callers | toJson }} }]
    {{- end }}
  - ports: [{ port: 7401 }]
    from: {{ $monitoring }}
{{- if include "rouse.hasOwnValkey" . }}
---
{{ include "rouse.policy" "rouse-valkey" }}
  - ports: [{ port: 6379 }]
    from: [{ podSelector: { matchLabels: { app.kubernetes.io/name: rouse-coordinator } } }]
{{- end }}
{{- end }}
