http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: llm
    route_prefix: /
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: smol
            model_source: HuggingFaceTB/SmolLM2-135M-Instruct
          deployment_config:
            num_replicas: 2
          engine_kwargs:
            quantization: A16W4_INT4
            enable_sleep_mode: true
