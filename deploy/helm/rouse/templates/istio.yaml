{{/* This takes the chart's context, and gives the part of a WasmPlugin that is the same for every proxy. */}}
{{- define "rouse.wasmPlugin" -}}
url: {{ print "oci://" (include "rouse.filterImage" .) | quote }}
{{- with (.Values.filter).pullSecret }}
imagePullSecret: {{ quote . }}
{{- end }}
# This phase follows authentication and authorization, so a request that is denied wakes nothing.
phase: STATS
# Otherwise a proxy that cannot fetch the image would deny every request.
failStrategy: FAIL_OPEN
{{- /* The other Service is headless, and Istio's cluster for such a Service cannot carry a filter's calls. */}}
pluginConfig: {{ include "rouse.filterKeys" (list . "cluster" (print "outbound|7400||rouse-coordinator-any." (include "rouse.serviceDomain" .))) }}
{{- end }}

{{- if (.Values.istio).enabled }}
{{- $istio := .Values.istio }}
{{- range $istio.namespaces | default (list ($istio.rootNamespace | default "istio-system")) }}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: rouse
  namespace: {{ quote . }}
spec:
  # This mode covers gateways, and what sidecars send. A pod that sleeps has no sidecar to receive with.
  match: [{ mode: CLIENT }]
  {{- include "rouse.wasmPlugin" $ | nindent 2 }}
{{- end }}
{{- range $istio.waypoints }}
{{- $targets := list (dict "group" "gateway.networking.k8s.io" "kind" "Gateway" "name" .name) }}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: rouse-{{ .name }}
  namespace: {{ quote .namespace }}
spec:
  targetRefs: {{ toJson $targets }}
  {{- include "rouse.wasmPlugin" $ | nindent 2 }}
---
# This patches nothing. Its annotation is what gives the waypoint a cluster for the coordinators.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: rouse-{{ .name }}
  namespace: {{ quote .namespace }}
  annotations:
    envoyfilter.istio.io/referenced-services: {{ $.Release.Namespace }}/rouse-coordinator-any.{{ include "rouse.serviceDomain" $ }}
spec:
  targetRefs: {{ toJson $targets }}
{{- end }}
{{- end }}
