"""gemlite's kernels behind one torch op, and the choice of their tiles.

Nothing here imports vLLM, so this runs wherever torch and Triton do.
"""
