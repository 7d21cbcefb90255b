"""Find the layers of a built model that a preset must leave, from what each one is."""

from collections.abc import Iterator

from torch.nn import Module, ModuleList
from transformers import PreTrainedConfig
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsMultiModal

_TOWER_CONFIGS = ("vision_config", "audio_config")


def routers(model: Module) -> Iterator[Module]:
    """The layers beside a mixture's experts that score each of them, or weigh a shared one."""
    for block in model.modules():
        # Some models keep their experts in a plain list.
        counts = {len(each) for each in block.children() if isinstance(each, ModuleList)}
        for layer in block.children():
            if isinstance(layer, LinearBase) and layer.output_size in counts:
                yield layer
        for runner in block.children():
            if isinstance(runner, MoERunner):
                yield from filter(None, [runner.gate, runner.shared_expert_gate])
                scores = (1, runner.moe_config.num_logical_experts)
                for layer in block.modules():
                    if isinstance(layer, ReplicatedLinear) and layer.output_size in scores:
                        yield layer


def towers(model: Module) -> Iterator[Module]:
    """The modules of vision and audio encoders and of their projectors.

    Most models mark theirs. An unmarked one is still built from the config of that modality.
    """
    for parent in model.modules():
        if SupportsMultiModal in type(parent).__mro__:
            for name in _marked_towers(parent):
                yield from parent.get_submodule(name).modules()
    configs = [each for module in model.modules() for each in _configs(module)]
    senses = [vars(config).get(key) for config in configs for key in _TOWER_CONFIGS]
    known = set(map(id, filter(None, senses)))
    for module in model.modules():
        if known.intersection(map(id, _configs(module))):
            yield from module.modules()


def tied_heads(model: Module) -> Iterator[Module]:
    """The heads whose weight is the input embeddings'."""
    tables = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
    for head in tables:
        others = (weight for each in tables if each is not head for weight in each.parameters())
        if isinstance(head, ParallelLMHead) and set(head.parameters()).intersection(others):
            yield head


def _configs(module: Module) -> list[PreTrainedConfig]:
    return [each for each in vars(module).values() if isinstance(each, PreTrainedConfig)]


def _marked_towers(model: object) -> tuple[str, ...]:
    assert isinstance(model, SupportsMultiModal)
    return tuple(model._tower_model_names)
