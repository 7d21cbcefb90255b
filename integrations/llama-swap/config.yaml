# vLLM takes minutes to start when it has kernels to compile.
healthCheckTimeout: 900

# llama-swap passes the name on, so each server has to answer to it.
models:
  smol:
    cmd: >-
      vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name smol
      --host 127.0.0.1 --port ${PORT}
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
    ttl: 1800

  smol-int4:
    cmd: >-
      vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name smol-int4
      --host 127.0.0.1 --port ${PORT} --quantization A16W4_INT4
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
    ttl: 1800
