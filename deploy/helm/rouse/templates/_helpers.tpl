{{/* Separated by commas, and empty for all of them. */}}
{{- define "rouse.namespaces" -}}
{{- if and .Values.allNamespaces .Values.namespaces }}{{ fail "set namespaces or allNamespaces, not both" }}{{ end -}}
{{- if not .Values.allNamespaces }}{{ .Values.namespaces | default (list .Release.Namespace) | join "," }}{{ end -}}
{{- end }}

{{- define "rouse.hasOwnValkey" -}}
{{- if and .Values.valkey.url .Values.valkey.urlSecret }}{{ fail "set valkey.url or valkey.urlSecret, not both" }}{{ end -}}
{{- if not (or .Values.valkey.url .Values.valkey.urlSecret) }}yes{{ end -}}
{{- end }}

{{- define "rouse.pod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the values, and one part of them. */}}
{{- define "rouse.container" -}}
image: {{ (last .).image | quote }}
{{- with (first .).imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* The rest take a Deployment's name. This one ends inside its pod's spec. */}}
{{- define "rouse.replicated" -}}
strategy:
  rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
selector:
  matchLabels: { app.kubernetes.io/name: {{ . }} }
template:
  metadata:
    labels: { app.kubernetes.io/name: {{ . }} }
  spec:
    # Otherwise each Service named rouse-* would add ROUSE_* variables.
    enableServiceLinks: false
    topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: { app.kubernetes.io/name: {{ . }} }
{{- end }}

{{- define "rouse.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: {{ . }} }
{{- end }}

{{- define "rouse.policy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ . }}
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: {{ . }} }
  policyTypes: [Ingress]
  ingress:
{{- end }}
