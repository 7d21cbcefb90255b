"""Run the int4 kernel with a given config."""

import torch

from vllm_gemlite.formats.int4 import PADDING, WHOLE_ROW, Int4Weights
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, counters
from vllm_gemlite.gemm.int4.configs import Int4Config


def multiply(
    x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None, config: Int4Config, gpu: Gpu
) -> torch.Tensor:
    """`x @ weights + bias` in one launch. `x` is a contiguous matrix with at least one row."""
    # Importing Triton's language takes a second, which only a worker that needs it should spend.
    from vllm_gemlite.gemm.int4.kernel import int4_matmul

    rows, padded_n = len(x), weights.scales.shape[1]
    grid = configs.grid(config, rows, weights.n, weights.k, gpu)
    output = x.new_empty(rows, weights.n)
    # The partial sums belong to this call, so torch keeps them from other streams and graphs.
    size = grid.parts * rows * padded_n if grid.parts > 1 else 1
    partials = x.new_empty(size, dtype=torch.float32)
    # A launch that does not split K counts nothing, and only needs a pointer of the right type.
    tiles = grid.n_tiles * grid.m_tiles
    arrivals = counters.take(tiles, x.device) if grid.parts > 1 else weights.words
    whole_row = weights.group == WHOLE_ROW
    int4_matmul[grid[:3]](
        x,
        weights.words,
        weights.scales,
        weights.zeros,
        weights.scales if bias is None else bias,
        output,
        partials,
        arrivals,
        m=rows,
        n=weights.n,
        k_by_8=weights.k // 8,
        n_by_128=padded_n // PADDING,
        steps=grid.steps,
        group_stride=0 if whole_row else padded_n,
        has_bias=int(bias is not None),
        GROUP=PADDING if whole_row else weights.group,
        ZEROS=weights.zeros_kind,
        BM=config.m,
        BN=config.n,
        BK=config.k,
        WARPS=config.warps,
        STAGES=config.stages,
        WGMMA=config.wgmma,
        PDL=config.pdl,
        num_warps=config.warps,
        num_stages=config.stages,
        launch_pdl=config.pdl,
    )
    return output
