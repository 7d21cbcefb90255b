"""Hide the processor's instructions beyond AVX2, for which the testbed compiles no kernels."""

import torch

_BEYOND_AVX2 = "avx512", "avx512_bf16", "amx_tile", "amx_fp16"


def install() -> None:
    for name in _BEYOND_AVX2:
        setattr(torch.cpu, f"_is_{name}_supported", lambda: False)
