"""Our kernel for 4-bit weights and 16-bit activations: `torch.ops.vllm_gemlite.int4_linear`."""
