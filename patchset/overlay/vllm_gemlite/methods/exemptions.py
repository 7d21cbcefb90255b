"""The layers that a preset leaves in 16 bits for what they are, whatever their format and shape."""

from torch.nn import Module
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer

from vllm_gemlite.layers import aliases, decisions, direct_reads, roles
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.methods.load_time import GemLiteLoadTimeLinearMethod

_ROUTER = "a router"


def of_layer(layer: Layer, prefix: str) -> str | None:
    """The cause that shows while the layer is built, or None."""
    config = get_current_vllm_config()
    model, drafts = config.model_config, config.speculative_config
    if isinstance(layer, GateLinear):
        return _ROUTER
    if isinstance(layer, LinearBase) and layer.params_dtype != model.dtype:
        return f"the model keeps it in {layer.params_dtype}"
    if isinstance(layer, ParallelLMHead):
        if drafts and drafts.draft_model_config:
            return "a draft model may read its weight"
        if config.lora_config:
            return "LoRA takes its type from the weight"
        if model.convert_type == "classify":
            return "the classifier is made from its weight"
        if model.head_dtype != model.dtype:
            return f"the logits are computed in {model.head_dtype}"
    if direct_reads.is_read(layer, prefix):
        return direct_reads.CAUSE
    return None


def in_model(model: Module, leave_towers: bool) -> dict[Module, str]:
    """The causes that show only in the whole model. Aliased layers get real weights."""
    causes = dict.fromkeys(_fill_aliases(model), direct_reads.CAUSE)
    causes |= dict.fromkeys(roles.tied_heads(model), "tied to the input embeddings")
    causes |= dict.fromkeys(roles.routers(model), _ROUTER)
    if leave_towers:
        causes |= dict.fromkeys(roles.towers(model), "part of a vision or audio tower")
    return causes


def _fill_aliases(model: Module) -> set[Module]:
    """Give real weights to the preset's layers that the model has aliases of, and return them."""
    offered = {
        layer
        for layer, decision in decisions.among(model.modules())
        if isinstance(decision.method, GemLiteLoadTimeLinearMethod)
    }
    shared = list(aliases.find(model, offered))
    for layer in {alias.layer for alias in shared}:
        materialize_layer(layer, get_layerwise_info(layer))
    for alias in shared:
        alias.follow()
    return offered & {module for alias in shared for module in (alias.layer, alias.holder)}
