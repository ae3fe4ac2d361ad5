{{- if .Values.networkPolicy.enabled }}
{{- $monitoring := printf "[{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: %q } } }]" .Values.networkPolicy.monitoring }}
{{ include "rouse.policy" "rouse-gateway" }}
  - ports: [{ port: 8080 }]
  - ports: [{ port: 9901 }]
    from: {{ $monitoring }}
---
{{ include "rouse.policy" "rouse-coordinator" }}
  - ports: [{ port: 7400 }]
    from: [{ podSelector: { matchLabels: { app.kubernetes.io/name: rouse-gateway } } }]
  - ports: [{ port: 7401 }]
    from: {{ $monitoring }}
{{- if include "rouse.hasOwnValkey" . }}
---
{{ include "rouse.policy" "rouse-valkey" }}
  - ports: [{ port: 6379 }]
    from: [{ podSelector: { matchLabels: { app.kubernetes.io/name: rouse-coordinator } } }]
{{- end }}
{{- end }}
