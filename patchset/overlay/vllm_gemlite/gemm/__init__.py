"""Low-bit matrix products as torch ops: our int4 kernel, gemlite's kernels, and their tuning.

Nothing here imports vLLM, so this runs wherever torch and Triton do.
"""
