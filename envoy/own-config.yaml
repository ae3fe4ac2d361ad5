# An Envoy gateway that has routes of its own beside Rouse's. docs/own-envoy.md explains it.
# scripts/own-config writes this file, and marks what it adds to `rouse envoy-config` with "Added".
node: { id: rouse, cluster: rouse }

admin:
  address: { socket_address: { address: "127.0.0.1", port_value: 9901 } }
  ignore_global_conn_limit: true

layered_runtime:
  layers:
  - name: rouse
    static_layer:
      # Envoy's other HTTP/2 codec closes a connection after 1,000 cancelled streams, which a front
      # proxy reaches when held requests time out there. Envoy 1.37 cannot raise that limit.
      envoy.reloadable_features.http2_use_oghttp2: true
      # A connection is closed once it has had this many streams, and half were cancelled at once.
      overload.premature_reset_total_stream_count: 32000

# These headers are looked up for every request, so they are inline. To find any other header, Envoy
# would first index all the headers of the message.
inline_headers:
- { inline_header_name: x-rouse-replay, inline_header_type: REQUEST_HEADER }
- { inline_header_name: x-rouse-http2, inline_header_type: REQUEST_HEADER }
- { inline_header_name: x-rouse-stale, inline_header_type: RESPONSE_HEADER }
- { inline_header_name: x-ate-assignment-stale, inline_header_type: RESPONSE_HEADER }

bootstrap_extensions:
- name: envoy.bootstrap.internal_listener
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener

stats_config:
  stats_tags:
  - { tag_name: outcome, regex: '^wasmcustom\.rouse\.filter\.requests(\.(\w+))$' }
  - { tag_name: reason, regex: '^wasmcustom\.rouse\.filter\.refusals(\.(\w+))$' }

overload_manager:
  refresh_interval: 0.1s
  resource_monitors:
  - name: envoy.resource_monitors.fixed_heap
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
      max_heap_size_bytes: 1073741824
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 15000
  actions:
  - name: envoy.overload_actions.shrink_heap
    triggers: [{ name: envoy.resource_monitors.fixed_heap, threshold: { value: 0.8 } }]
  - name: envoy.overload_actions.stop_accepting_requests
    triggers: [{ name: envoy.resource_monitors.fixed_heap, threshold: { value: 0.9 } }]

static_resources:
  listeners:
  - name: clients
    address: { socket_address: { address: "127.0.0.1", port_value: 8080 } }
    # By default a second Envoy could bind the same port, and answer a share of its requests.
    enable_reuse_port: false
    connection_balance_config: { exact_balance: {} }
    socket_options:
    - { description: "TCP_USER_TIMEOUT closes a client that has stopped reading", level: 6, name: 18, int_value: 3600000, state: STATE_LISTENING }
    per_connection_buffer_limit_bytes: 262144
    # The TLS inspector waits for a connection's first bytes, with or without TLS, so a silent
    # connection times out.
    listener_filters:
    - name: envoy.filters.listener.tls_inspector
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector
    listener_filters_timeout: 10s
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: clients
          # The idle timer runs while a request is held, so it must outlast the longest hold.
          stream_idle_timeout: 3660s
          request_headers_timeout: 10s
          # With any delay but zero, Envoy drops the end of a response that closes its connection, once a slow
          # client has paused for that long. A long delay would also hide each broken stream for that long.
          delayed_close_timeout: 0s
          max_request_headers_kb: 128
          common_http_protocol_options: { max_headers_count: 2000 }
          server_header_transformation: PASS_THROUGH
          # The actor decides whether it wants the body, as it would with no gateway.
          proxy_100_continue: true
          generate_request_id: false
          http_protocol_options:
            enable_trailers: true
            accept_http_10: true
            # An IP address names no actor, so a request with no host is also refused with a reason.
            default_host_for_http_10: 0.0.0.0
            # A server may ignore an offer to upgrade, but Envoy would refuse the request. The pattern matches
            # every protocol that does not start like websocket or spdy.
            ignore_http_11_upgrade: [{ safe_regex: { regex: "(?i)([^sw]|s[^p]|w[^e]|we[^b]|web[^s]).*" } }]
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            # A paused stream buffers up to its window. The connection's window covers all the streams' windows,
            # so that paused streams never starve a running one.
            initial_stream_window_size: 131072
            initial_connection_window_size: 2097152000
            allow_connect: true
            # A malformed message ends its own stream, and not the others on its connection.
            override_stream_error_on_invalid_http_message: true
          # These mappers give Envoy's own refusals a reason, as the filter's refusals have.
          local_reply_config:
            mappers:
            - filter: {"status_code_filter":{"comparison":{"value":{"default_value":431,"runtime_key":"rouse.status_431"}}}}
              status_code: 431
              headers_to_add:
              - { header: { key: x-rouse-reason, value: headers_too_large }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:headers_too_large\",\"title\":\"The request has too many headers, or too large ones.\",\"status\":431,\"reason\":\"headers_too_large\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"status_code_filter":{"comparison":{"value":{"default_value":507,"runtime_key":"rouse.status_507"}}}}
              status_code: 503
              headers_to_add:
              - { header: { key: x-rouse-reason, value: stale_route }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              - { header: { key: retry-after, value: "1" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:stale_route\",\"title\":\"The actor was not at its address. Nothing was acted on.\",\"status\":503,\"reason\":\"stale_route\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"extension_filter":{"name":"envoy.access_loggers.extension_filters.cel","typed_config":{"@type":"type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter","expression":"response.code_details == \"overload\""}}}
              status_code: 503
              headers_to_add:
              - { header: { key: x-rouse-reason, value: gateway_full }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              - { header: { key: retry-after, value: "1" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:gateway_full\",\"title\":\"The gateway has no memory to spare for this request.\",\"status\":503,\"reason\":\"gateway_full\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"response_flag_filter":{"flags":["UPE"]}}
              status_code: 502
              headers_to_add:
              - { header: { key: x-rouse-reason, value: bad_response }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:bad_response\",\"title\":\"The actor got the request, and its response was malformed or had too large headers.\",\"status\":502,\"reason\":\"bad_response\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
          upgrade_configs:
          - upgrade_type: websocket
          - upgrade_type: spdy/3.1
          route_config:
            virtual_hosts:
            - name: actors
              domains: ["*.localhost", "*.localhost:8080"]
              request_body_buffer_limit: 1048576
              routes:
              - match: { prefix: /, grpc: {} }
                route:
                  cluster: http2_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
              # The filter sets this header for a port that states HTTP/2. An upgrade still goes in HTTP/1.1.
              - match:
                  prefix: /
                  headers: [{ name: x-rouse-http2, present_match: true }, { name: upgrade, present_match: false }]
                route:
                  cluster: http2_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
              - match: { prefix: / }
                route: &to_actor
                  cluster: http1_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
            # Added: one shop, whose routes name its actor themselves.
            - name: shop
              domains: [shop.localhost, "shop.localhost:8080"]
              request_body_buffer_limit: 1048576
              routes:
              - match: { prefix: /static }
                direct_response: { status: 200, body: { inline_string: "no actor needed\n" } }
              - match: { prefix: /healthz }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, wake: false } } }
                route: *to_actor
              - match: { prefix: / }
                metadata: { filter_metadata: { rouse: { actor: demo/shop, hold: 1s } } }
                route: *to_actor
            # Added: the filter's key "unmatched" lets requests for other hosts come here.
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
                name: clients
                root_id: clients
                failure_policy: FAIL_RELOAD
                # All listeners share this VM, and with it the route cache.
                vm_config:
                  vm_id: rouse
                  runtime: envoy.wasm.runtime.v8
                  code: { local: {"filename":"dist/rouse_filter.wasm"} }
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "unmatched": "pass",
                      "coordinator": {
                        "cluster": "rouse",
                        "fallback_cluster": "rouse_patient"
                      },
                      "hold": "15000ms",
                      "max_header_bytes": 65536,
                      "max_headers": 1000,
                      "max_held_bytes": 536870912,
                      "pool_key": "server_name",
                      "replay": {
                        "address_shards": 0,
                        "buffer_bytes": 1048576,
                        "cached_routes": 20000,
                        "listener": "outer"
                      }
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
              dynamic_stats: false

  # The replay listener has no port. Only a retry from this Envoy can reach it, so it may trust
  # x-rouse-replay.
  - name: replay
    internal_listener: {}
    bypass_overload_manager: true
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: replay
          # The idle timer runs while a request is held, so it must outlast the longest hold.
          stream_idle_timeout: 3660s
          request_headers_timeout: 10s
          # With any delay but zero, Envoy drops the end of a response that closes its connection, once a slow
          # client has paused for that long. A long delay would also hide each broken stream for that long.
          delayed_close_timeout: 0s
          max_request_headers_kb: 192
          common_http_protocol_options: { max_headers_count: 3000 }
          server_header_transformation: PASS_THROUGH
          # The actor decides whether it wants the body, as it would with no gateway.
          proxy_100_continue: true
          generate_request_id: false
          http_protocol_options:
            enable_trailers: true
            accept_http_10: true
            # An IP address names no actor, so a request with no host is also refused with a reason.
            default_host_for_http_10: 0.0.0.0
            # A server may ignore an offer to upgrade, but Envoy would refuse the request. The pattern matches
            # every protocol that does not start like websocket or spdy.
            ignore_http_11_upgrade: [{ safe_regex: { regex: "(?i)([^sw]|s[^p]|w[^e]|we[^b]|web[^s]).*" } }]
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            # A paused stream buffers up to its window. The connection's window covers all the streams' windows,
            # so that paused streams never starve a running one.
            initial_stream_window_size: 131072
            initial_connection_window_size: 2097152000
            allow_connect: true
            # A malformed message ends its own stream, and not the others on its connection.
            override_stream_error_on_invalid_http_message: true
          # These mappers give Envoy's own refusals a reason, as the filter's refusals have.
          local_reply_config:
            mappers:
            - filter: {"status_code_filter":{"comparison":{"value":{"default_value":431,"runtime_key":"rouse.status_431"}}}}
              status_code: 431
              headers_to_add:
              - { header: { key: x-rouse-reason, value: headers_too_large }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:headers_too_large\",\"title\":\"The request has too many headers, or too large ones.\",\"status\":431,\"reason\":\"headers_too_large\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"status_code_filter":{"comparison":{"value":{"default_value":507,"runtime_key":"rouse.status_507"}}}}
              status_code: 503
              headers_to_add:
              - { header: { key: x-rouse-reason, value: stale_route }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              - { header: { key: retry-after, value: "1" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:stale_route\",\"title\":\"The actor was not at its address. Nothing was acted on.\",\"status\":503,\"reason\":\"stale_route\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"extension_filter":{"name":"envoy.access_loggers.extension_filters.cel","typed_config":{"@type":"type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter","expression":"response.code_details == \"overload\""}}}
              status_code: 503
              headers_to_add:
              - { header: { key: x-rouse-reason, value: gateway_full }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              - { header: { key: retry-after, value: "1" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:gateway_full\",\"title\":\"The gateway has no memory to spare for this request.\",\"status\":503,\"reason\":\"gateway_full\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
            - filter: {"response_flag_filter":{"flags":["UPE"]}}
              status_code: 502
              headers_to_add:
              - { header: { key: x-rouse-reason, value: bad_response }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
              body: { inline_string: "{\"type\":\"urn:rouse:bad_response\",\"title\":\"The actor got the request, and its response was malformed or had too large headers.\",\"status\":502,\"reason\":\"bad_response\"}\n" }
              body_format_override:
                text_format_source: { inline_string: "%LOCAL_REPLY_BODY%" }
                content_type: application/problem+json
          upgrade_configs:
          - upgrade_type: websocket
          - upgrade_type: spdy/3.1
          route_config:
            virtual_hosts:
            - name: actors
              domains: ["*"]
              request_body_buffer_limit: 1048576
              routes:
              - match: { prefix: /, grpc: {} }
                route:
                  cluster: http2_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
              # The filter sets this header for a port that states HTTP/2. An upgrade still goes in HTTP/1.1.
              - match:
                  prefix: /
                  headers: [{ name: x-rouse-http2, present_match: true }, { name: upgrade, present_match: false }]
                route:
                  cluster: http2_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
              - match: { prefix: / }
                route:
                  cluster: http1_with_replay
                  # The route has no timeout, since the hold bounds the wait and a response may take any time.
                  timeout: 0s
                  # The one retry goes to the replay listener. Each condition proves that the actor did not act on
                  # the request. Add no condition that does not prove this.
                  retry_policy:
                    retry_on: connect-failure,reset-before-request,refused-stream,retriable-headers
                    num_retries: 1
                    retry_back_off: { base_interval: 0.001s }
                    retriable_headers:
                    - { name: x-rouse-stale, present_match: true }
                    - { name: x-ate-assignment-stale, present_match: true }
          http_filters:
          - name: rouse
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: replay
                root_id: replay
                failure_policy: FAIL_RELOAD
                # All listeners share this VM, and with it the route cache.
                vm_config:
                  vm_id: rouse
                  runtime: envoy.wasm.runtime.v8
                  code: { local: {"filename":"dist/rouse_filter.wasm"} }
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "coordinator": {
                        "cluster": "rouse",
                        "fallback_cluster": "rouse_patient"
                      },
                      "max_held_bytes": 536870912,
                      "pool_key": "server_name",
                      "replay": {
                        "address_shards": 0,
                        "buffer_bytes": 1048576,
                        "cached_routes": 20000,
                        "listener": "internal"
                      }
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
              dynamic_stats: false

  clusters:
  - name: rouse
    type: STATIC
    connect_timeout: 1s
    load_assignment:
      cluster_name: rouse
      endpoints:
      - lb_endpoints:
        - endpoint: { address: { socket_address: { address: "127.0.0.1", port_value: 7400 } } }
    # Leaving a frozen replica takes both pings and a health check. The pings break the calls that are
    # already there, and the health check keeps new ones away.
    health_checks:
    - grpc_health_check: {}
      timeout: 1s
      interval: 0.25s
      no_traffic_interval: 0.25s
      healthy_threshold: 1
      unhealthy_threshold: 1
    common_lb_config: { healthy_panic_threshold: { value: 0 } }
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            connection_keepalive: { interval: 0.5s, timeout: 1s }
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  # The filter sets the address in filter state, which no client can write.
  - name: actors_http1
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    connect_timeout: 2s
    # An address in use is kept for long, since adding one costs Envoy's main thread more the more
    # addresses there are.
    cleanup_interval: 60s
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          # A request fails if the actor closes an idle connection just as it is sent.
          idle_timeout: 1s
          max_headers_count: 1000
          max_response_headers_kb: 64
        explicit_http_config:
          http_protocol_options: { enable_trailers: true }
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  - name: http1_with_replay
    lb_policy: CLUSTER_PROVIDED
    cluster_type:
      name: envoy.clusters.composite
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
        clusters: [{ name: actors_http1 }, { name: replay }]
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  # The filter sets the address in filter state, which no client can write.
  - name: actors_http2
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    connect_timeout: 2s
    # An address in use is kept for long, since adding one costs Envoy's main thread more the more
    # addresses there are.
    cleanup_interval: 60s
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          # A request fails if the actor closes an idle connection just as it is sent.
          idle_timeout: 1s
          max_headers_count: 1000
          max_response_headers_kb: 64
        explicit_http_config:
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            initial_stream_window_size: 1048576
            override_stream_error_on_invalid_http_message: true
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  - name: http2_with_replay
    lb_policy: CLUSTER_PROVIDED
    cluster_type:
      name: envoy.clusters.composite
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
        clusters: [{ name: actors_http2 }, { name: replay }]
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  - name: replay
    load_assignment:
      cluster_name: replay
      endpoints:
      - lb_endpoints:
        - endpoint: { address: { envoy_internal_address: { server_listener_name: replay } } }
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
          # This limit is too low for clients that leave to trip the defence against rapid resets,
          # which would close the connection on those that stay.
          max_requests_per_connection: 200
          max_headers_count: 2000
          max_response_headers_kb: 128
        explicit_http_config:
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            # A paused stream buffers up to its window. The connection's window covers all the streams' windows,
            # so that paused streams never starve a running one.
            initial_stream_window_size: 131072
            initial_connection_window_size: 2097152000
            allow_connect: true
            # A malformed message ends its own stream, and not the others on its connection.
            override_stream_error_on_invalid_http_message: true
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }

  # This cluster has the same replicas as the cluster `rouse`, with longer timeouts. It is used when
  # every replica is too slow for that cluster.
  - name: rouse_patient
    type: STATIC
    connect_timeout: 5s
    load_assignment:
      cluster_name: rouse_patient
      endpoints:
      - lb_endpoints:
        - endpoint: { address: { socket_address: { address: "127.0.0.1", port_value: 7400 } } }
    # Leaving a frozen replica takes both pings and a health check. The pings break the calls that are
    # already there, and the health check keeps new ones away.
    health_checks:
    - grpc_health_check: {}
      timeout: 5s
      interval: 1s
      no_traffic_interval: 1s
      healthy_threshold: 1
      unhealthy_threshold: 1
    common_lb_config: { healthy_panic_threshold: { value: 0 } }
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            max_concurrent_streams: 16000
            # All of a connection's streams may be answered or cancelled at once. With its default limits, Envoy
            # takes that for a flood and closes the connection.
            max_outbound_frames: 64000
            max_outbound_control_frames: 32000
            connection_keepalive: { interval: 0.5s, timeout: 5s }
    # A held request takes a slot for as long as it waits, so the circuit breakers are set out of reach.
    # The overload manager is the limit.
    circuit_breakers:
      thresholds:
      - { max_connections: 1000000, max_pending_requests: 1000000, max_requests: 1000000, max_retries: 1000000 }
