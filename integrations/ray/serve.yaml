proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: llm
    route_prefix: /
    # ray.serve.llm's application, whose replicas also refuse a host with another vLLM.
    import_path: vllm_gemlite.host.ray_serve:build_openai_app
    args:
      # Every request passes through the ingress, so it stays on the host that Ray cannot do without.
      ingress_deployment_config:
        ray_actor_options:
          resources:
            node:__internal_head__: 0.001
          # A request on a host that falls silent ends only when a ping goes unanswered, and Ray's
          # default is minutes. With more than one a minute, Ray drops sound connections.
          runtime_env:
            env_vars:
              RAY_grpc_client_keepalive_time_ms: "65000"
              RAY_grpc_client_keepalive_timeout_ms: "20000"
      llm_configs:
        - model_loading_config:
            model_id: smol
            model_source: HuggingFaceTB/SmolLM2-135M-Instruct
          deployment_config:
            num_replicas: 2
          engine_kwargs:
            quantization: A16W4_INT4
            enable_sleep_mode: true
