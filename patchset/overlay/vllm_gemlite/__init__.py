"""What this build adds to vLLM. vLLM's patched files call into this package.

`python -m vllm_gemlite` shows what the installed wheel holds.
"""
