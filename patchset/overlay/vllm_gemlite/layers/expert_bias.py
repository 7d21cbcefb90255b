"""Expert biases for vLLM's Triton kernel for integer experts, which takes none."""

import torch


def add_expert_bias(
    outputs: torch.Tensor,
    bias: torch.Tensor | None,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
) -> None:
    """Add each expert's bias to `outputs`: tokens by their experts by features.

    `topk_weights` is given if the kernel has already multiplied the outputs by it.
    """
    if bias is None:
        return
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    here = (topk_ids >= 0) & (local >= 0)
    factors = here if topk_weights is None else here * topk_weights
    outputs.addcmul_(bias[local], factors.unsqueeze(2).to(outputs.dtype))
