{{- if not .Values.backend }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" "rouse-coordinator" "namespace" .Release.Namespace) | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rouse-coordinator
---
# Replica counts are kept here, since writing them on a workload takes a right to change its pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rouse-notes
rules:
- { apiGroups: [""], resources: [configmaps], verbs: [get, create, update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rouse-notes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rouse-notes }
subjects: {{ $subjects }}
{{- $kind := ternary "ClusterRole" "Role" .Values.allNamespaces }}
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ $metadata }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }} }
subjects: {{ $subjects }}
{{- end }}
{{- end }}
