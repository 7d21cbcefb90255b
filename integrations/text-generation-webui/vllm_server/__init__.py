"""Generate with a running `vllm serve`. The web UI loads `script`."""
