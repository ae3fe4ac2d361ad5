# Rouse in an Envoy config of your own, with the cache, replay and metrics. docs/own-envoy.md
# explains each setting, and `rouse envoy-config --parts` prints them for your flags.
admin:
  address: { socket_address: { address: 127.0.0.1, port_value: 9901 } }

bootstrap_extensions:
- name: envoy.bootstrap.internal_listener
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener

# Every request has these looked up, which this makes cheaper.
inline_headers:
- { inline_header_name: x-rouse-replay, inline_header_type: REQUEST_HEADER }
- { inline_header_name: x-rouse-stale, inline_header_type: RESPONSE_HEADER }

# The labels that the shipped alerts and dashboard go by.
stats_config:
  stats_tags:
  - { tag_name: outcome, regex: '^wasmcustom\.rouse\.filter\.requests(\.(\w+))$' }
  - { tag_name: reason, regex: '^wasmcustom\.rouse\.filter\.refusals(\.(\w+))$' }

static_resources:
  listeners:
  - name: gateway
    address: { socket_address: { address: 127.0.0.1, port_value: 8080 } }
    enable_reuse_port: false # or a second Envoy could bind the port too
    connection_balance_config: { exact_balance: {} }
    # On Linux, TCP_USER_TIMEOUT closes a client that has read nothing for an hour.
    socket_options: [{ level: 6, name: 18, int_value: 3600000, state: STATE_LISTENING }]
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: gateway
          stream_idle_timeout: 3600s # above max_hold, and long enough for a quiet stream
          delayed_close_timeout: 0s # or a slow client loses the end of its download
          upgrade_configs: [{ upgrade_type: websocket }]
          http2_protocol_options: &windows
            allow_connect: true
            max_concurrent_streams: 16000
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            initial_stream_window_size: 131072
            initial_connection_window_size: 2097152000
          route_config:
            virtual_hosts:
            - name: shop
              domains: [shop.localhost, "shop.localhost:8080"]
              request_body_buffer_limit: 1048576
              routes:
              - match: { prefix: /static }
                direct_response: { status: 200, body: { inline_string: "no actor needed\n" } }
              - match: { prefix: /healthz }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, wake: false } } }
                route: &http1
                  cluster: http1_with_replay
                  timeout: 0s
                  # Each condition proves that the actor did not act. Add none that does not.
                  retry_policy: &replay
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers: [{ name: x-rouse-stale, present_match: true }]
              - match: { prefix: / }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, hold: 1s } } }
                route: *http1
            - name: actors
              domains: ["*.localhost", "*.localhost:8080"]
              request_body_buffer_limit: 1048576
              routes: &actors
              - match: { prefix: /, grpc: {} }
                route: { cluster: http2_with_replay, timeout: 0s, retry_policy: *replay }
              - match: { prefix: / }
                route: *http1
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
                root_id: gateway
                failure_policy: FAIL_RELOAD
                vm_config: &vm
                  vm_id: rouse
                  runtime: envoy.wasm.runtime.v8
                  code: { local: { filename: dist/rouse_filter.wasm } }
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "coordinator": {"cluster": "rouse", "fallback_cluster": "rouse_patient"},
                      "host_pattern": "{name}.{space}.localhost",
                      "unmatched": "pass",
                      "max_held_bytes": 536870912,
                      "pool_key": "server_name",
                      "replay": {"listener": "outer"}
                    }
          - &router
            name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  # Never give it a port: it trusts x-rouse-replay.
  - name: replay
    internal_listener: {}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: replay
          stream_idle_timeout: 3600s
          delayed_close_timeout: 0s
          upgrade_configs: [{ upgrade_type: websocket }]
          http2_protocol_options: *windows
          route_config:
            virtual_hosts:
            - { name: actors, domains: ["*"], request_body_buffer_limit: 1048576, routes: *actors }
          http_filters:
          - name: rouse
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                root_id: replay
                failure_policy: FAIL_RELOAD
                vm_config: *vm
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "coordinator": {"cluster": "rouse", "fallback_cluster": "rouse_patient"},
                      "max_held_bytes": 536870912,
                      "pool_key": "server_name",
                      "replay": {"listener": "internal"}
                    }
          - *router

  clusters:
  # Leaving a frozen replica takes both the health check and the pings.
  - name: rouse
    connect_timeout: 1s
    load_assignment:
      cluster_name: rouse
      endpoints: &coordinators
      - lb_endpoints:
        - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 7400 } } }
    health_checks:
    - { grpc_health_check: {}, timeout: 1s, interval: 0.25s, no_traffic_interval: 0.25s, healthy_threshold: 1, unhealthy_threshold: 1 }
    common_lb_config: { healthy_panic_threshold: { value: 0 } }
    circuit_breakers: &no_breakers # each request of a herd takes a slot, and the default is 1024
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            connection_keepalive: { interval: 0.5s, timeout: 1s }
            max_concurrent_streams: 16000
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000

  # For when every replica is only slow.
  - name: rouse_patient
    connect_timeout: 5s
    load_assignment:
      cluster_name: rouse_patient
      endpoints: *coordinators
    health_checks:
    - { grpc_health_check: {}, timeout: 5s, interval: 1s, no_traffic_interval: 1s, healthy_threshold: 1, unhealthy_threshold: 1 }
    common_lb_config: { healthy_panic_threshold: { value: 0 } }
    circuit_breakers: *no_breakers
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            connection_keepalive: { interval: 0.5s, timeout: 5s }
            max_concurrent_streams: 16000
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000

  # Never set use_http_header here: any client could then choose the address.
  - name: actors_http1
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    connect_timeout: 2s
    circuit_breakers: *no_breakers
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options: { idle_timeout: 1s }
        explicit_http_config: { http_protocol_options: {} }

  - name: http1_with_replay
    lb_policy: CLUSTER_PROVIDED
    circuit_breakers: *no_breakers
    cluster_type:
      name: envoy.clusters.composite
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
        clusters: [{ name: actors_http1 }, { name: replay }]

  - name: actors_http2
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    connect_timeout: 2s
    circuit_breakers: *no_breakers
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options: { idle_timeout: 1s }
        explicit_http_config: { http2_protocol_options: {} }

  - name: http2_with_replay
    lb_policy: CLUSTER_PROVIDED
    circuit_breakers: *no_breakers
    cluster_type:
      name: envoy.clusters.composite
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
        clusters: [{ name: actors_http2 }, { name: replay }]

  - name: replay
    circuit_breakers: *no_breakers
    load_assignment:
      cluster_name: replay
      endpoints:
      - lb_endpoints:
        - endpoint: { address: { envoy_internal_address: { server_listener_name: replay } } }
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options: { idle_timeout: 4s, max_requests_per_connection: 200 }
        explicit_http_config: { http2_protocol_options: *windows }
