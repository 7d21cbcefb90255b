"""From where vLLM's loader puts each tensor, work out what can be stored quantized, and as what."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_gemlite.export.tracing import Copies, Copy, View
from vllm_gemlite.formats import layouts
from vllm_gemlite.layers import decisions, shape, weight_checks
from vllm_gemlite.layers.decisions import Decision, Declined, Left
from vllm_gemlite.linear.base import tensor
from vllm_gemlite.methods.integer_experts import LoadTimeIntegerExpertsMethod
from vllm_gemlite.methods.load_time import GemLiteLoadTimeLinearMethod
from vllm_gemlite.methods.names import Setting
from vllm_gemlite.methods.presets import PresetConfig
from vllm_gemlite.methods.saved_record import StoredLayer

_REARRANGED = "vLLM rearranges their weights as it loads them"


class Matrix(NamedTuple):
    """A module of the new checkpoint, and where the old one has its weight."""

    module: str
    source: str
    view: View
    """Outputs by inputs, whichever way the old checkpoint has it."""

    @property
    def transposed(self) -> bool:
        """Whether the old checkpoint has it as inputs by outputs, as for GPT-2's Conv1D."""
        return self.view.stride[1] != 1


@dataclass
class Job:
    """One of vLLM's layers. A linear layer's matrices are in the order in which it fuses them."""

    name: str
    stored: StoredLayer
    matrices: list[Matrix]
    widths: list[int] = field(default_factory=list)


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    at_load: dict[str, str] = field(default_factory=dict)
    """The layers that stay in 16 bits until the preset meets them at load time, and why."""
    left: dict[str, str] = field(default_factory=dict)
    """Those that the preset leaves, and why."""


def make(
    model: Module, preset: PresetConfig, copies: Copies, blanks: Mapping[str, torch.Tensor]
) -> Plan:
    plan = Plan()
    layers = list(decisions.among(model.modules()))
    namesakes = Counter(decision.name for _, decision in layers)
    users = Counter(name for each in copies.values() for name in {copy.name for copy in each})
    for layer, decision in layers:
        if isinstance(decision.outcome, Left) and decision.outcome.in_16_bits:
            plan.left[decision.name] = decision.outcome.cause
            continue
        if not (decision.kernel or isinstance(layer, RoutedExperts)):
            continue
        try:
            if isinstance(layer, RoutedExperts):
                asked = preset.targets.get(decision.target or "", preset.default)
                job = _experts(layer, decision, copies, blanks, asked)
            else:
                job = _linear(layer, decision, copies, blanks)
            if namesakes[decision.name] > 1 or any(users[each.source] > 1 for each in job.matrices):
                raise Declined("they share a name or a weight with another layer")
            plan.jobs.append(job)
        except Declined as reason:
            plan.at_load[decision.name] = str(reason)
    return plan


def _linear(
    layer: Module, decision: Decision, copies: Copies, blanks: Mapping[str, torch.Tensor]
) -> Job:
    method = decision.kernel
    assert isinstance(method, GemLiteLoadTimeLinearMethod)
    assert isinstance(layer, shape.Layer)
    k, n = shape.k_and_n(layer)
    found = copies.get(tensor(layer, "weight").untyped_storage(), [])
    weight_checks.check_complete(layer, decision, [] if found else ["weight"])
    matrices: list[Matrix] = []
    row = 0
    for copy in _joined(sorted(found, key=lambda copy: copy.target.offset)):
        if copy.name is None or blanks[copy.name].dim() != 2:
            raise Declined(_REARRANGED)
        if copy.source not in (View.of(blanks[copy.name]), View.of(blanks[copy.name].T)):
            raise Declined(_REARRANGED)
        rows = copy.source.size[0]
        if copy.target != View((rows, k), (k, 1), row * k) or copy.source.size != (rows, k):
            raise Declined(_REARRANGED)
        fits = layouts.can_hold(method.format, method.group, row, rows, k)
        if not (copy.name.endswith(".weight") and (fits or method.setting.fit == "symmetric")):
            raise Declined("the format cannot hold their names or shapes")
        matrices.append(Matrix(copy.name.removesuffix(".weight"), copy.name, copy.source))
        row += rows
    if row != n:
        raise Declined("vLLM pads them")
    stored = StoredLayer.of(method.setting, [each.module for each in matrices])
    return Job(decision.name, stored, matrices, shape.widths(layer))


def _joined(copies: list[Copy]) -> list[Copy]:
    """A loader copies an already fused matrix in parts. Join those that follow on both sides."""
    joined = copies[:1]
    for copy in copies[1:]:
        last = joined[-1]
        pairs = list(zip(last[1:], copy[1:], strict=True))
        if copy.name == last.name and all(map(_follows, *zip(*pairs, strict=True))):
            size = (last.source.size[0] + copy.source.size[0], *last.source.size[1:])
            joined[-1] = Copy(copy.name, *(view._replace(size=size) for view in last[1:]))
        else:
            joined.append(copy)
    return joined


def _follows(first: View, second: View) -> bool:
    end = first.offset + first.size[0] * first.stride[0]
    return second.stride == first.stride and second.offset == end


def _experts(
    layer: RoutedExperts,
    decision: Decision,
    copies: Copies,
    blanks: Mapping[str, torch.Tensor],
    asked: Setting,
) -> Job:
    method = layer.quant_method
    if not isinstance(method, LoadTimeIntegerExpertsMethod):
        raise Declined("the GPU decides what vLLM can do with these experts")
    if method.setting.in_hqq_layout and not asked.in_hqq_layout:
        raise Declined("other tools could not read them beside the other layers")
    matrices = list(_expert_matrices(layer, decision, copies))
    used: Counter[str] = Counter()
    for each in matrices:
        used[each.source] += math.prod(each.view.size)
    parents = {each.module.rsplit(".", 2)[0] for each in matrices}
    if len(parents) > 1 or any(blanks[name].numel() != count for name, count in used.items()):
        raise Declined(_REARRANGED)
    return Job(decision.name, StoredLayer.of(method.setting, list(parents), experts=True), matrices)


def _expert_matrices(layer: RoutedExperts, decision: Decision, copies: Copies) -> Iterator[Matrix]:
    """One that the checkpoint stacks with the others gets the name that vLLM knows it by alone."""
    fused = list(filter(None, [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name]))
    for stem, leaves in ("w13", fused), ("w2", [layer.ckpt_down_proj_name]):
        weight = tensor(layer, f"{stem}_weight")
        count, n, k = weight.shape
        size, found = (n // len(leaves), k), copies.get(weight.untyped_storage(), [])
        if sum(math.prod(copy.target.size) for copy in found) < weight.numel():
            raise decision.error("the checkpoint lacks some of its experts.")
        if len(found) != count * len(leaves):
            raise Declined(_REARRANGED)
        for copy in found:
            if copy.name is None or not copy.source.size == copy.target.size == size:
                raise Declined(_REARRANGED)
            expert, leaf = divmod(copy.target.offset // math.prod(size), len(leaves))
            module = copy.name.removesuffix(".weight")
            if module.split(".")[-2:-1] != [str(expert)]:
                parent = module.rpartition(".")[0]
                if parent == decision.name.rpartition(".")[0]:  # The stack is beside the layer.
                    parent = decision.name
                module = f"{parent}.{expert}.{leaves[leaf]}"
            elif not module.endswith(leaves[leaf]):
                module = f"{module.rpartition('.')[0]}.{leaves[leaf]}"
            yield Matrix(module, copy.name, copy.source)
