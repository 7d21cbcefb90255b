# vLLM takes minutes to start when it has kernels to compile.
healthCheckTimeout: 900

# Show vLLM's log too, which says why a server did not start.
logToStdout: both

# llama-swap passes the name on, so each server has to answer to it.
# Past `concurrencyLimit`, which is 10 by default, it refuses requests that vLLM would queue.
models:
  smol:
    cmd: >-
      vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name smol
      --host 127.0.0.1 --port ${PORT}
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
    ttl: 1800
    concurrencyLimit: 100000

  smol-int4:
    cmd: >-
      vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name smol-int4
      --host 127.0.0.1 --port ${PORT} --quantization A16W4_INT4
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
    ttl: 1800
    concurrencyLimit: 100000
