{{/* This gives the watched namespaces with commas between them, or nothing for all of them. */}}
{{- define "rouse.namespaces" -}}
{{- $given := list .Values.namespaces .Values.allNamespaces .Values.namespaceSelector | compact -}}
{{- if gt (len $given) 1 }}{{ fail "set only one of namespaces, allNamespaces and namespaceSelector" }}{{ end -}}
{{- if not (or .Values.allNamespaces .Values.namespaceSelector) }}{{ .Values.namespaces | default (list .Release.Namespace) | join "," }}{{ end -}}
{{- end }}

{{/* This gives the range of ports for intercepted calls, or nothing if interception is off. An
upgrade with --reuse-values brings no defaults for values that are new to the release. */}}
{{- define "rouse.interceptPorts" -}}
{{- $intercept := .Values.intercept | default dict -}}
{{- if and $intercept.enabled .Values.backend }}{{ fail "intercept.enabled needs the Kubernetes backend; remove backend" }}{{ end -}}
{{- if and $intercept.enabled (not (include "rouse.hasOwnGateway" .)) }}{{ fail "intercept.enabled needs Rouse's own gateways; remove it, or set gateway.enabled" }}{{ end -}}
{{- if $intercept.enabled }}{{ $intercept.ports | default "20000-20999" }}{{ end -}}
{{- end }}

{{- define "rouse.hasOwnGateway" -}}
{{- if ne (toString .Values.gateway.enabled) "false" }}yes{{ end -}}
{{- end }}

{{/* This gives what follows a Service's name in its full host name. */}}
{{- define "rouse.serviceDomain" -}}
{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain | default "cluster.local" }}
{{- end }}

{{- define "rouse.filterImage" -}}
{{ (.Values.filter).image | default "rouse-filter" | trimPrefix "oci://" }}
{{- end }}

{{/* This takes the chart's context, the filter's name_by and the coordinators' cluster, and gives the
filter's keys for a gateway that does its own routing. */}}
{{- define "rouse.filterKeys" -}}
{{- $values := (first .).Values -}}
{{- $keys := dict "routing" "existing" "name_by" (index . 1) "fail_open" true "hold" "30s" "directory" (not $values.backend) "coordinator" (dict "cluster" (last .)) -}}
{{- range $key, $value := ($values.filter).keys }}{{ $_ := set $keys $key $value }}{{ end -}}
{{- $longest := $keys.max_hold | default "60s" -}}
{{- if gt (trimSuffix "s" $keys.hold | int) (trimSuffix "s" $longest | int) }}{{ fail (print "the filter's hold, " $keys.hold ", is above its max_hold, " $longest "; set both under filter.keys") }}{{ end -}}
{{- toJson $keys -}}
{{- end }}

{{- define "rouse.hasOwnValkey" -}}
{{- if and .Values.valkey.url .Values.valkey.urlSecret }}{{ fail "set valkey.url or valkey.urlSecret, not both" }}{{ end -}}
{{- if not (or .Values.valkey.url .Values.valkey.urlSecret) }}yes{{ end -}}
{{- end }}

{{/* Each of the next two takes the values, and the part of them for one kind of pod. */}}
{{- define "rouse.pod" -}}
{{- $part := last . -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
{{- with (first .).imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $part $key | default (get (first $) $key) }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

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
{{- with (last .).envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}

{{/* This takes a key, the chart's own entries for that list, and the user's. */}}
{{- define "rouse.list" -}}
{{- with concat (index . 1) (index . 2 | default list) }}{{ first $ }}: {{ toJson . }}{{ end -}}
{{- end }}

{{/* This takes a Deployment's name and its part of the values, and ends inside its pod's spec. */}}
{{- define "rouse.replicated" -}}
{{- $labels := dict "app.kubernetes.io/name" (first .) -}}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" $labels) -}}
strategy:
  rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
selector:
  matchLabels: {{ toJson $labels }}
template:
  metadata:
    labels: {{ merge dict $labels ((last .).podLabels | default dict) | toJson }}
    {{- with (last .).podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    # Otherwise each Service named rouse-* would add ROUSE_* variables.
    enableServiceLinks: false
    topologySpreadConstraints: {{ (last .).topologySpreadConstraints | default (list $spread) | toJson }}
{{- end }}

{{/* Each of the rest takes a Deployment's name. */}}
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
