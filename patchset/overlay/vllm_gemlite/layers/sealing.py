"""Seal a layer that we quantize: only the code that loads and runs it can get at its weight.

A model that computes with `layer.weight` itself would take our packed bits for numbers. It gets
a `SealedWeight`, which says where the weight is and refuses the rest. The parameter keeps its name
and its place in `named_parameters`, which loading, reloading and offloading go by.
"""

import json
import os
import sys
from pathlib import Path

import torch
import vllm
from torch._guards import TracingContext
from torch.nn import Module
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_gemlite.layers.sealed_weight import SealedWeight

OTHER_CHECKPOINT = (
    "Serve a checkpoint that has this layer in 16 bits. `python -m vllm_gemlite quantize` writes "
    "one if `ignore` in --quantization-config names the layer."
)
"""The way out for a layer that is stored quantized."""

_ATTRIBUTE = "gemlite_sealed"


def _paths(package_file: str, names: str) -> tuple[str, ...]:
    return tuple(os.path.join(Path(package_file).parent, name) for name in names.split())


_LINEAR_OWNERS = (
    os.path.join(Path(__file__).parents[1], ""),
    *_paths(torch.__file__, "_dynamo/ nn/modules/module.py nn/utils/"),
    *_paths(
        vllm.__file__,
        "distributed/ model_executor/kernels/ model_executor/layers/linear.py "
        "model_executor/layers/quantization/ model_executor/layers/vocab_parallel_embedding.py "
        "model_executor/model_loader/ model_executor/offloader/ model_executor/utils.py",
    ),
)
_EXPERT_OWNERS = (
    *_LINEAR_OWNERS,
    *_paths(vllm.__file__, "lora/ model_executor/layers/fused_moe/ model_executor/warmup/"),
)
_OWNERS = {"weight": _LINEAR_OWNERS, "w13_weight": _EXPERT_OWNERS, "w2_weight": _EXPERT_OWNERS}
"""For each parameter that can be sealed, the files and folders whose code still gets it."""


def ignoring(layer_name: str) -> str:
    """The way out for a layer that a preset quantizes. The pattern covers every block."""
    parts = ("*" if part.isdecimal() else part for part in layer_name.split("."))
    option = json.dumps({"ignore": [".".join(parts)]})
    return f"Leave it in 16 bits with --quantization-config '{option}'."


def seal(layer: Module, layer_name: str, way_out: str) -> None:
    """Seal the layer's weight, or those of its experts. A second call changes nothing."""
    if _ATTRIBUTE in vars(layer):
        return
    is_linear = isinstance(layer, LinearBase | VocabParallelEmbedding)
    refusal = (
        f"Cannot serve {layer_name} quantized: the model's own code reads its weight. {way_out}"
    )
    vars(layer)[_ATTRIBUTE] = {
        name: SealedWeight(layer, name, refusal)
        for name in (["weight"] if is_linear else ["w13_weight", "w2_weight"])
    }
    # Set here and not in a patch, so that torch.compile never traces it unless gemlite is in use.
    type(layer).__getattr__ = _get_attribute  # type: ignore[method-assign, assignment]


def _get_attribute(layer: Module, name: str) -> object:
    if name in _OWNERS and _ATTRIBUTE in layer.__dict__:
        sealed = layer.__dict__[_ATTRIBUTE].get(name)
        if sealed is not None:
            if name not in layer._parameters:
                # As with vLLM's own packed layers, `hasattr` is false.
                raise AttributeError(sealed.refusal)
            if torch.compiler.is_dynamo_compiling():
                reader = _traced_reader()
            else:
                reader = sys._getframe(1).f_code.co_filename
            if not reader.startswith(_OWNERS[name]):
                return sealed
    return Module.__getattr__(layer, name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_reader() -> str:
    """The file of the code that torch.compile is tracing, which has no frame."""
    files = [frame.filename for frame in TracingContext.extract_stack()]
    return next(file for file in reversed(files) if file != __file__)
