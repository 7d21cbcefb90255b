"""gemlite's kernels behind `torch.ops.vllm_gemlite.linear`, and the choice of their configs."""
