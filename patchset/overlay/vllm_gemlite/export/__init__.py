"""`python -m vllm_gemlite quantize`: write a preset's result as a checkpoint."""
