"""Match `ignore` and `targets` against a layer, by vLLM's name for it or by the checkpoint's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vllm.model_executor.layers.quantization.utils.config_utils import is_equal_or_regex_match

_ONE_EXPERT = re.compile(r"(?<=experts)\.\d+\.\w+$")


class LayerNames:
    def __init__(self) -> None:
        self.in_checkpoint: dict[str, set[str]] = defaultdict(set)
        """For each name that vLLM gives a module, what the checkpoint calls it."""

    def add(self, modules: Iterable[str]) -> None:
        """Learn the checkpoint's modules. A block's experts count as one."""
        for module in modules:
            name = _ONE_EXPERT.sub("", module)
            self.in_checkpoint[name].add(name)

    def rename(self, renamed: Mapping[str, str]) -> None:
        """Learn vLLM's names. A model within a model may rename them again."""
        pairs = [(new, set(self.in_checkpoint[old])) for old, new in renamed.items()]
        for new, originals in pairs:
            self.in_checkpoint[new] |= originals

    def originals(self, name: str) -> set[str]:
        """vLLM may also nest a model one level deeper than the checkpoint does."""
        known = self.in_checkpoint
        return known.get(name) or known.get(name.partition(".")[2]) or set()

    def spellings(self, name: str, fused: Mapping[str, list[str]]) -> Iterator[str]:
        """What the checkpoint may call the layer, or one of the matrices that it fuses."""
        for module in name, *shards(name, fused):
            yield from (*sorted(self.originals(module)), module, module.partition(".")[2])

    def matching(self, name: str, patterns: Iterable[str]) -> set[str]:
        return {
            pattern
            for pattern in patterns
            for spelling in (name, *self.originals(name))
            if is_equal_or_regex_match(spelling, pattern, use_fnmatch=True)
        }

    def matching_by_shard(
        self, name: str, patterns: Sequence[str], fused: Mapping[str, list[str]]
    ) -> list[set[str]]:
        """The patterns that match the layer whole, or else those for each matrix that it fuses."""
        if whole := self.matching(name, patterns):
            return [whole]
        return [self.matching(shard, patterns) for shard in shards(name, fused)]


def shards(name: str, fused: Mapping[str, list[str]]) -> list[str]:
    parent, dot, leaf = name.rpartition(".")
    return [parent + dot + part for part in fused.get(leaf, [leaf])]
