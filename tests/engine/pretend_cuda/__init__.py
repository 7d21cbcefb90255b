"""Run vLLM's CUDA platform with no GPU: its kernel selection, weight processing and forward pass.

Tensors stay on the CPU. Triton's kernels run in the interpreter, and `kernels.py` stands in for
the compiled ones.
"""
