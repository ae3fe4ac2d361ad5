{{- if not .Values.backend }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "helm.sh/hook-weight" "-1") $hook | toJson }}
{{- $coordinator := .Values.coordinator }}
# The hook below writes to this ConfigMap, which keeps the coordinators from putting anything to sleep
# again. It is the chart's, so that Helm deletes it after their rights have gone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rouse-uninstall
---
# The right to find all of Rouse's ConfigMaps exists only while the hook runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rouse-release
  annotations: {{ $first }}
rules:
- { apiGroups: [""], resources: [configmaps], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rouse-release
  annotations: {{ $first }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rouse-release }
subjects: [{ kind: ServiceAccount, name: rouse-coordinator, namespace: {{ .Release.Namespace | quote }} }]
---
# This Job scales up every workload that sleeps. It fails while a Service is intercepted, and Helm then
# prints its log and deletes nothing.
apiVersion: batch/v1
kind: Job
metadata:
  name: rouse-release
  annotations: {{ merge (dict "helm.sh/hook-output-log-policy" "hook-failed") $hook | toJson }}
spec:
  backoffLimit: 0
  template:
    metadata:
      # A mesh's sidecar would keep the Job from ending.
      labels: { app.kubernetes.io/name: rouse-release, sidecar.istio.io/inject: "false" }
      annotations: { linkerd.io/inject: disabled }
    spec:
      {{- include "rouse.pod" (list .Values $coordinator) | nindent 6 }}
      enableServiceLinks: false
      serviceAccountName: rouse-coordinator
      restartPolicy: Never
      containers:
      - name: release
        {{- include "rouse.container" (list .Values $coordinator) | nindent 8 }}
        args: [release, "--backend=kubernetes://"]
        {{ include "rouse.list" (list "env" list $coordinator.env) }}
        {{ include "rouse.list" (list "volumeMounts" list $coordinator.volumeMounts) }}
      {{ include "rouse.list" (list "volumes" list $coordinator.volumes) }}
{{- end }}
