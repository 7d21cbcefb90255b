"""`python -m vllm_gemlite bench`: race the linear backends on this GPU."""
