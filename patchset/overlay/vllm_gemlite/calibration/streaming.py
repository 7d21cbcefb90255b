"""Transformers' model of a checkpoint, whose weights are read only while their block runs."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn import Module, ModuleList, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import conversion_mapping, core_model_loading
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_utils import LoadStateDictConfig

Read = Callable[[str], torch.Tensor]


class StreamedModel:
    """It computes in float32. Raises whatever Transformers does for a model that it lacks."""

    def __init__(
        self,
        model: str,
        names: Iterable[str],
        device: torch.device,
        trust_remote_code: bool,
        revision: str | None = None,
    ) -> None:
        """`model` is a folder or a Hub name, and `names` are those of the checkpoint's tensors."""
        self.device = device
        self.model = _build(model, revision, device, trust_remote_code)
        self._conversions: list[Any] = conversion_mapping.get_model_conversion_mapping(self.model)
        self._blanks = dict(self.model.named_parameters(remove_duplicate=False))
        self._sources = self._find_sources(names)
        self._loaded: dict[torch.UntypedStorage, list[str]] = {}
        self.blocks = dict(_blocks(self.model))
        """The modules that are loaded as a whole, by their names."""

    def longest_row(self, wanted: int) -> int:
        """As many of `wanted` tokens as the model has positions for."""
        stated = self.model.config.get_text_config().to_dict()
        limits = [stated.get(key) for key in ("max_position_embeddings", "n_positions")]
        return min([wanted, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])

    def sources_of(self, weight: torch.Tensor) -> list[str]:
        """The checkpoint's tensors that went into the parameter of which this is a view."""
        return self._loaded.get(weight.untyped_storage(), [])

    @contextmanager
    def reading(self, read: Read, after_block: Callable[[], object]) -> Iterator[None]:
        """Within, the model can run."""
        in_blocks = {f"{name}.{key}" for name, it in self.blocks.items() for key in it.state_dict()}
        resident = [name for name in self.model.state_dict() if name not in in_blocks]
        hooks = []
        for name, block in self.blocks.items():
            targets = [f"{name}.{key}" for key in block.state_dict()]

            def enter(*_: object, targets: list[str] = targets) -> None:
                self._load(targets, read)

            def leave(*_: object, targets: list[str] = targets) -> None:
                self._unload(targets)
                after_block()

            hooks += [block.register_forward_pre_hook(enter), block.register_forward_hook(leave)]
        try:
            with torch.no_grad():
                self._load(resident, read)
                yield
        finally:
            for hook in hooks:
                hook.remove()
            self._unload(self._blanks)

    def _find_sources(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of the model's tensors, those of the checkpoint from which it is made."""
        renamings = [step for step in self._conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in self._conversions if isinstance(step, WeightConverter)]
        targets, sources = self.model.state_dict(), defaultdict(list)
        for name in names:
            target, _ = core_model_loading.rename_source_key(
                name, renamings, converters, self.model.base_model_prefix, targets
            )
            sources[target if target in targets else name].append(name)
        return dict(sources)

    def _load(self, targets: list[str], read: Read) -> None:
        stored = {target: self._stored_as(target) for target in targets}
        tensors = {name: read(name) for it in stored.values() for name in self._sources.get(it, [])}
        settings = LoadStateDictConfig(
            device_map={"": self.device}, dtype=torch.float32, weight_mapping=self._conversions
        )
        with _no_progress_bars():
            core_model_loading.convert_and_load_state_dict_in_model(self.model, tensors, settings)
        for target in self._blanks.keys() & stored.keys():
            parameter = self.model.get_parameter(stored[target])
            parameter.requires_grad_(False)
            if parameter.is_meta and self.device.type != "meta":
                raise LookupError(f"the checkpoint has no {target}")
            self._put(stored[target], self._blanks[target])
            self._put(target, parameter)
            self._loaded[parameter.untyped_storage()] = self._sources.get(stored[target], [])

    def _stored_as(self, target: str) -> str:
        """The name under which the checkpoint has a tensor: that of its twin, if it is tied."""
        if target in self._sources or target not in self._blanks:
            return target
        twins = (name for name, blank in self._blanks.items() if blank is self._blanks[target])
        return next((name for name in twins if name in self._sources), target)

    def _unload(self, targets: Iterable[str]) -> None:
        for target in self._blanks.keys() & set(targets):
            self._loaded.pop(self.model.get_parameter(target).untyped_storage(), None)
            self._put(target, self._blanks[target])

    def _put(self, target: str, parameter: Parameter) -> None:
        module, _, name = target.rpartition(".")
        self.model.get_submodule(module).register_parameter(name, parameter)


def model_class(
    config: transformers.PreTrainedConfig, model: str, trust: bool, revision: str | None = None
) -> type[transformers.PreTrainedModel]:
    """The class that the checkpoint names, in its own code or in Transformers."""
    architecture = (config.architectures or [""])[0]
    for reference in vars(config).get("auto_map", {}).values():
        if trust and str(reference).endswith(f".{architecture}"):
            return get_class_from_dynamic_module(reference, model, revision=revision)
    if architecture not in dir(transformers):
        raise ValueError(f"it has no class {architecture}")
    named: type[transformers.PreTrainedModel] = getattr(transformers, architecture)
    return named


def first_line(error: Exception) -> str:
    """Transformers' errors run to pages."""
    return textwrap.shorten(str(error).strip().partition("\n")[0] or type(error).__name__, 200)


def _build(
    name: str, revision: str | None, device: torch.device, trust: bool
) -> transformers.PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, which it computes itself, are real."""
    config = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=trust
    )
    build: Callable[..., Any] = model_class(config, name, trust, revision)._from_config

    def to_meta(_module: Module, _name: str, parameter: Parameter) -> Parameter:
        if parameter.is_meta:
            return parameter
        return Parameter(parameter.to("meta"), requires_grad=False)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.device("cpu"):
        model: transformers.PreTrainedModel = build(
            config, dtype=torch.float32, experts_implementation="eager"
        )
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            module._buffers[key] = buffer.to(device)
    model.eval()
    return model


def _blocks(parent: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """The members of the outermost lists, and every other module that has a matrix itself."""
    for name, module in parent.named_children():
        has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
        if isinstance(parent, ModuleList) or has_matrix:
            yield prefix + name, module
        else:
            yield from _blocks(module, f"{prefix}{name}.")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_on = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            transformers.logging.enable_progress_bar()
