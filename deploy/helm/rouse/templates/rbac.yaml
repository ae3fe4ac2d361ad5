{{- if not .Values.backend }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" "rouse-coordinator" "namespace" .Release.Namespace) | toJson }}
{{- $intercepts := include "rouse.interceptPorts" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rouse-coordinator
  {{- with .Values.coordinator.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
# Replica counts are kept here, since writing them on a workload takes a right to change its pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rouse-notes
rules:
- { apiGroups: [""], resources: [configmaps], verbs: [get, create, update, delete] }
{{- if $intercepts }}
- { apiGroups: [""], resources: [configmaps], resourceNames: [rouse-intercept-ports], verbs: [list, watch] }
- { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rouse-notes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rouse-notes }
subjects: {{ $subjects }}
{{- $kind := ternary "ClusterRole" "Role" (include "rouse.namespaces" . | empty) }}
{{- $name := print "rouse-actors-" .Release.Namespace }}
{{- range include "rouse.namespaces" . | splitList "," }}
{{- $metadata := ternary (dict "name" $name) (dict "name" $name "namespace" .) (empty .) | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ $metadata }}
rules:
- { apiGroups: [""], resources: [services, pods], verbs: [list, watch] }
- { apiGroups: [""], resources: [events], verbs: [create, list] }
- { apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, watch] }
- { apiGroups: [apps], resources: [deployments/scale, statefulsets/scale], verbs: [get, patch] }
{{- if $.Values.namespaceSelector }}
- { apiGroups: [""], resources: [namespaces], verbs: [list, watch] }
{{- end }}
{{- if $intercepts }}
- { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, update, delete] }
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ $metadata }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }} }
subjects: {{ $subjects }}
{{- end }}
{{- end }}
