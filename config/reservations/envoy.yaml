# Three uses of reservations, in front of a stand-in application. docs/reservations.md explains each.
#
# x-tenant and x-account are taken on trust here. In production, have your own filters set them, and
# refuse a request that lacks them.
static_resources:
  listeners:
    - name: ingress
      address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # With this, Envoy replaces the client's x-request-id by one of its own.
                use_remote_address: true
                normalize_path: true
                merge_slashes: true
                http_filters:
                  # This finds the token count in a streamed answer.
                  - name: envoy.filters.http.sse_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.sse_to_metadata.v3.SseToMetadata
                      response_rules:
                        content_parser:
                          name: envoy.content_parsers.json
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.content_parsers.json.v3.JsonContentParser
                            rules:
                              - rule:
                                  selectors: [{key: usage}, {key: total_tokens}]
                                  on_present: {metadata_namespace: llm, key: tokens, type: NUMBER}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: app
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: headgate}
                      # A call that fails or takes longer lets the request through.
                      timeout: 0.25s
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      enable_retry_after_header: true
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        # Calls in flight.
                        - match: {prefix: /reports}
                          route: {cluster: application, timeout: 60s}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &reports {request_headers: {header_name: x-tenant, descriptor_key: reports}}
                                    - &reserve {request_headers: {header_name: x-request-id, descriptor_key: headgate_reserve}}
                                - actions:
                                    - *reports
                                    - &settle {request_headers: {header_name: x-request-id, descriptor_key: headgate_settle}}
                                  apply_on_stream_done: true

                        # A token budget.
                        - match: {prefix: /chat}
                          route: {cluster: application, timeout: 60s}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &chat {request_headers: {header_name: x-tenant, descriptor_key: chat}}
                                    - *reserve
                                  hits_addend: {number: 300}
                                # The count, if one came. Otherwise nothing, if the application gave an error or broke off.
                                - actions: [*chat, *settle]
                                  hits_addend:
                                    format: >-
                                      %CEL('llm' in metadata.filter_metadata ? int(metadata.filter_metadata.llm.tokens)
                                      : response.code >= 500 || response.code >= 300 && response.code_details == 'via_upstream'
                                      || response.code_details.startsWith('upstream_reset') ? 0 : null)%
                                  apply_on_stream_done: true
                                # Envoy drops the settle above if it has no cost, as after a hang-up. This one then leaves the
                                # estimate standing.
                                - actions: [*chat, *settle]
                                  apply_on_stream_done: true

                        # A login limit that counts only wrong passwords.
                        - match: {prefix: /login}
                          route: {cluster: application, timeout: 60s}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &login {request_headers: {header_name: x-account, descriptor_key: login}}
                                    - *reserve
                                # The application must answer a wrong password with 401 or 403, or else change that list.
                                # A guess also counts if the client cuts it short, by hanging up or by a request so broken that
                                # Envoy answers 4xx itself. The application may have checked the password by then.
                                - actions: [*login, *settle]
                                  hits_addend:
                                    format: >-
                                      %CEL(response.code in [401, 403] || response.code < 200
                                      || response.code >= 400 && response.code < 500 && response.code_details != 'via_upstream'
                                      ? 1 : 0)%
                                  apply_on_stream_done: true
                                # After a hang-up there may be no status, and so no settle above. This one leaves the try spent.
                                - actions: [*login, *settle]
                                  apply_on_stream_done: true

    # The stand-in. Delete it, and point the `application` cluster at your own.
    - name: application
      address:
        socket_address: {address: 127.0.0.1, port_value: 10001}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: application
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: application
                      domains: ["*"]
                      routes:
                        - match: {prefix: /chat}
                          direct_response:
                            status: 200
                            body: {inline_string: "data: {\"usage\": {\"total_tokens\": 42}}\n\n"}
                          response_headers_to_add:
                            - header: {key: content-type, value: text/event-stream}
                              append_action: OVERWRITE_IF_EXISTS_OR_ADD
                        - match: {prefix: /login}
                          direct_response: {status: 401, body: {inline_string: "wrong password\n"}}
                        - match: {prefix: /}
                          direct_response: {status: 200, body: {inline_string: "hello\n"}}

  clusters:
    - name: headgate
      # With a name that resolves to every replica, this spreads calls among them.
      type: STRICT_DNS
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # A replica that is stopping reports NOT_SERVING for --drain-delay (5 s) while it still answers.
      # Checking more often than that moves the calls away before any can fail.
      health_checks:
        - grpc_health_check: {service_name: ratelimit}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 1s
          unhealthy_threshold: 2
          healthy_threshold: 1
      load_assignment:
        cluster_name: headgate
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}

    - name: application
      connect_timeout: 1s
      load_assignment:
        cluster_name: application
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 10001}}}
