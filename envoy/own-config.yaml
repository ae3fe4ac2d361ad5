# Rouse in an Envoy config of your own. docs/own-envoy.md explains it.
admin:
  address: { socket_address: { address: 127.0.0.1, port_value: 9901 } }

static_resources:
  listeners:
  - name: gateway
    address: { socket_address: { address: 127.0.0.1, port_value: 8080 } }
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: gateway
          stream_idle_timeout: 300s # above max_hold
          route_config:
            virtual_hosts:
            - name: shop
              domains: [shop.localhost, "shop.localhost:*"]
              routes:
              - match: { prefix: /static }
                metadata: { filter_metadata: { rouse: { enabled: false } } }
                direct_response: { status: 200, body: { inline_string: "no actor needed\n" } }
              - match: { prefix: /healthz }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, wake: false } } }
                route: { cluster: actors }
              - match: { prefix: / }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, hold: 1s } } }
                route: { cluster: actors, timeout: 0s }
            - name: actors
              domains: ["*.demo.localhost", "*.demo.localhost:8080"]
              routes:
              - match: { prefix: / }
                route: { cluster: actors, timeout: 0s }
            - name: everything_else
              domains: ["*"]
              routes:
              - match: { prefix: / }
                direct_response: { status: 200, body: { inline_string: "not an actor\n" } }
          http_filters:
          - name: rouse
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                failure_policy: FAIL_RELOAD
                vm_config:
                  runtime: envoy.wasm.runtime.v8
                  code: { local: { filename: dist/rouse_filter.wasm } }
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "coordinator": {"cluster": "rouse"},
                      "host_pattern": "{name}.{space}.localhost",
                      "unmatched": "pass"
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  # Never set use_http_header here: any client could then choose the address.
  - name: actors
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED

  - name: rouse
    load_assignment:
      cluster_name: rouse
      endpoints:
      - lb_endpoints:
        - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 7400 } } }
    # Each held request takes a slot, and the default is 1024.
    circuit_breakers:
      thresholds: [{ max_requests: 100000, max_pending_requests: 100000 }]
    # Leaving a frozen replica takes both the health check and the pings.
    health_checks:
    - grpc_health_check: {}
      timeout: 1s
      interval: 0.25s
      no_traffic_interval: 0.25s
      healthy_threshold: 1
      unhealthy_threshold: 1
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            connection_keepalive: { interval: 0.5s, timeout: 1s }
            # Each client that leaves cancels a call, and thousands may leave at once.
            max_outbound_frames: 200000
            max_outbound_control_frames: 100000
