# A gateway with budgets, in front of a stand-in model. docs/llm-gateway.md explains it.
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
                http_filters:
                  # This turns an API key into its name, ORGANISATION/TEAM/KEY. These keys are examples.
                  - name: envoy.filters.http.api_key_auth
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.api_key_auth.v3.ApiKeyAuth
                      key_sources: [{header: authorization}]
                      forwarding: {header: x-key-name, hide_credentials: true}
                      credentials:
                        - {key: sk-ci-old, client: acme/research/ci}
                        - {key: sk-ci-new, client: acme/research/ci}
                        - {key: sk-app, client: acme/support/app}
                  # This finds the model in the request.
                  - name: envoy.filters.http.json_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
                      request_rules:
                        rules:
                          - selectors: [{key: model}]
                            on_present: {metadata_namespace: llm, key: model, type: STRING}
                  # This finds the payers, the prices and the estimates.
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          -- Dollars for a million tokens, which is also millionths of a dollar for one.
                          local prices = {
                            small = {input = 1, output = 2},
                            large = {input = 10, output = 30},
                          }
                          local estimate = {input = 1000, output = 1000}

                          function envoy_on_request(request)
                            local metadata = request:streamInfo():dynamicMetadata()
                            local price = prices[(metadata:get("llm") or {}).model]
                            if not price then
                              return request:respond({[":status"] = "400"}, "unknown model\n")
                            end
                            local key = request:headers():get("x-key-name")
                            metadata:set("llm", "org", key:match("^[^/]*"))
                            metadata:set("llm", "team", key:match("^[^/]*/[^/]*"))
                            metadata:set("llm", "key", key)
                            metadata:set("llm", "input_price", price.input)
                            metadata:set("llm", "output_price", price.output)
                            metadata:set("llm", "estimated_tokens", estimate.input + estimate.output)
                            metadata:set("llm", "estimated_cost", math.ceil(estimate.input * price.input + estimate.output * price.output))
                          end
                  # This finds the token counts in a streamed answer.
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
                                  selectors: [{key: usage}, {key: prompt_tokens}]
                                  on_present: {metadata_namespace: usage, key: input, type: NUMBER}
                              - rule:
                                  selectors: [{key: usage}, {key: completion_tokens}]
                                  on_present: {metadata_namespace: usage, key: output, type: NUMBER}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: llm
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: headgate}
                      timeout: 0.25s
                      # A request that went through without an answer could go unbilled.
                      failure_mode_deny: true
                      enable_retry_after_header: true
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: llm
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: models, timeout: 240s}
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                # Before the request, reserve the estimates.
                                - actions:
                                    - &org {metadata: {descriptor_key: org, metadata_key: {key: llm, path: [{key: org}]}}}
                                    - &reserve {request_headers: {header_name: x-request-id, descriptor_key: headgate_reserve}}
                                  hits_addend: &estimated_cost {format: "%DYNAMIC_METADATA(llm:estimated_cost)%"}
                                - actions:
                                    - *org
                                    - &team {metadata: {descriptor_key: team, metadata_key: {key: llm, path: [{key: team}]}}}
                                    - *reserve
                                  hits_addend: *estimated_cost
                                - actions:
                                    - *org
                                    - &model {metadata: {descriptor_key: model, metadata_key: {key: llm, path: [{key: model}]}}}
                                    - *reserve
                                  hits_addend: *estimated_cost
                                - actions:
                                    - *org
                                    - &key {metadata: {descriptor_key: key, metadata_key: {key: llm, path: [{key: key}]}}}
                                    - *reserve
                                  hits_addend: {format: "%DYNAMIC_METADATA(llm:estimated_tokens)%"}

                                # After it, settle the usage, if it came. Otherwise settle nothing, if the model gave an error or
                                # broke off. A cost is rounded to the nearest millionth.
                                - actions:
                                    - *org
                                    - &settle {request_headers: {header_name: x-request-id, descriptor_key: headgate_settle}}
                                  hits_addend: &cost
                                    format: >-
                                      %CEL('usage' in metadata.filter_metadata
                                      ? int(metadata.filter_metadata.usage.input * metadata.filter_metadata.llm.input_price
                                      + metadata.filter_metadata.usage.output * metadata.filter_metadata.llm.output_price + 0.5)
                                      : response.code >= 500 || response.code >= 300 && response.code_details == 'via_upstream'
                                      || response.code_details.startsWith('upstream_reset') ? 0 : null)%
                                  apply_on_stream_done: true
                                - {actions: [*org, *team, *settle], hits_addend: *cost, apply_on_stream_done: true}
                                - {actions: [*org, *model, *settle], hits_addend: *cost, apply_on_stream_done: true}
                                - actions: [*org, *key, *settle]
                                  hits_addend:
                                    format: >-
                                      %CEL('usage' in metadata.filter_metadata
                                      ? int(metadata.filter_metadata.usage.input + metadata.filter_metadata.usage.output)
                                      : response.code >= 500 || response.code >= 300 && response.code_details == 'via_upstream'
                                      || response.code_details.startsWith('upstream_reset') ? 0 : null)%
                                  apply_on_stream_done: true

                                # Envoy drops a settle that has no cost, as after a hang-up. These then leave the estimates standing.
                                - {actions: [*org, *settle], apply_on_stream_done: true}
                                - {actions: [*org, *team, *settle], apply_on_stream_done: true}
                                - {actions: [*org, *model, *settle], apply_on_stream_done: true}
                                - {actions: [*org, *key, *settle], apply_on_stream_done: true}

    # The stand-in. Delete it, and point the `models` cluster at your own.
    - name: models
      address:
        socket_address: {address: 127.0.0.1, port_value: 10001}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: models
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: models
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          direct_response:
                            status: 200
                            body: {inline_string: "data: {\"usage\": {\"prompt_tokens\": 1000, \"completion_tokens\": 500}}\n\ndata: [DONE]\n\n"}
                          response_headers_to_add:
                            - header: {key: content-type, value: text/event-stream}
                              append_action: OVERWRITE_IF_EXISTS_OR_ADD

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

    - name: models
      connect_timeout: 1s
      load_assignment:
        cluster_name: models
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 10001}}}
