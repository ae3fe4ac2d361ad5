{{- if (.Values.envoyGateway).enabled }}
{{- $targets := dict }}
{{- range required "envoyGateway.gateways must name a Gateway" (.Values.envoyGateway.gateways | default nil) }}
{{- $target := dict "group" "gateway.networking.k8s.io" "kind" "Gateway" "name" .name }}
{{- $_ := set $targets .namespace (append (get $targets .namespace | default list) $target) }}
{{- end }}
{{- range $namespace, $gateways := $targets }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: rouse
  namespace: {{ quote $namespace }}
spec:
  targetRefs: {{ toJson $gateways }}
  wasm:
  - name: rouse
    failOpen: true
    code:
      type: Image
      image:
        url: {{ include "rouse.filterImage" $ | quote }}
        {{- with ($.Values.filter).pullSecret }}
        pullSecretRef: { name: {{ quote . }} }
        {{- end }}
    config: {{ include "rouse.filterKeys" (list $ "route" "rouse") }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: rouse
  namespace: {{ quote $namespace }}
spec:
  # Otherwise a route to a Service with no endpoints becomes a fixed 503, which a wake cannot change.
  routingType: Service
  # Otherwise a request that authorization is going to deny would wake its actor.
  filterOrder: [{ name: envoy.filters.http.wasm, after: envoy.filters.http.rbac }]
  # A policy cannot name a cluster for its module, so the coordinators' cluster is added here.
  bootstrap:
    type: Merge
    value: |
      static_resources:
        clusters:
        - name: rouse
          type: STRICT_DNS
          connect_timeout: 1s
          dns_lookup_family: V4_PREFERRED
          load_assignment:
            cluster_name: rouse
            endpoints:
            - lb_endpoints:
              {{- range list "rouse-coordinator" "rouse-coordinator-any" }}
              - endpoint: { address: { socket_address: { address: {{ . }}.{{ include "rouse.serviceDomain" $ }}, port_value: 7400 } } }
              {{- end }}
          health_checks:
          - { grpc_health_check: {}, timeout: 1s, interval: 0.25s, no_traffic_interval: 0.25s, healthy_threshold: 1, unhealthy_threshold: 1 }
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config:
                http2_protocol_options:
                  max_concurrent_streams: 16000
                  max_outbound_frames: 64000
                  max_outbound_control_frames: 32000
                  connection_keepalive: { interval: 0.5s, timeout: 1s }
          circuit_breakers:
            thresholds: [{ max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000 }]
{{- end }}
{{- end }}
