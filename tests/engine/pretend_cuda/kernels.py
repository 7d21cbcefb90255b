"""Stand-ins for the compiled ops around vLLM's expert kernels, under their real names."""

import torch

from pretend_cuda import marlin
from vllm_cpu_testbed import triton_experts

FP8 = torch.float8_e4m3fn


def silu_and_mul(output, x):
    gate, up = x.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def relu_squared(output, x):
    output.copy_(x.float().relu().square())


def fp8_groups(output, scales, x, group):
    groups = x.float().unflatten(-1, (-1, group))
    scales.copy_((groups.abs().amax(-1) / 448).clamp(min=1e-10).view_as(scales))
    output.copy_((groups / scales[..., None]).clamp(-448, 448).flatten(-2).to(FP8))


def fp8_rows(output, x, scales, upper_bound):
    assert upper_bound is None
    fp8_groups(output, scales, x, x.shape[-1])


def fp8_blocks(x, output, scales, group, _eps, _low, _high, powers_of_two, *_):
    fp8_groups(output, scales, x, group)
    if powers_of_two:
        scales.copy_(scales.log2().ceil().exp2())
        output.copy_((x.float() / scales.repeat_interleave(group, -1)).to(FP8))


def silu_and_mul_to_fp8_blocks(output, x, scales, group, upper_bound=None, transposed=False):
    assert upper_bound is None
    assert not transposed
    product = torch.empty(output.shape)
    silu_and_mul(product, x)
    fp8_groups(output, scales, product, group)


def moe_sum(routes, output, topk_ids=None, expert_map=None):
    assert expert_map is None
    output.copy_(routes.float().sum(1))


OPS = {
    "_C": {
        "silu_and_mul": silu_and_mul,
        "swigluoai_and_mul": triton_experts.swiglu_oai,
        "relu_squared": relu_squared,
        "dynamic_per_token_scaled_fp8_quant": fp8_rows,
        "per_token_group_fp8_quant": fp8_blocks,
        "silu_and_mul_per_block_quant": silu_and_mul_to_fp8_blocks,
        "gptq_marlin_repack": marlin.repack,
    },
    "_moe_C": {
        "moe_align_block_size": triton_experts.align,
        "moe_sum": moe_sum,
        "moe_wna16_marlin_gemm": marlin.gemm,
    },
}


def install():
    """Returns the libraries, which must be kept. Any other compiled op fails for want of a GPU."""
    libraries = []
    for namespace, ops in OPS.items():
        libraries.append(torch.library.Library(namespace, "IMPL"))
        for name, function in ops.items():
            libraries[-1].impl(name, function, "CPU")
    return libraries
