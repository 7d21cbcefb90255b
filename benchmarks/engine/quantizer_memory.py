"""The memory that a preset needs beyond a 16-bit layer while it quantizes it, as a share of it.

The shapes are Llama-70B's. It counts the bytes of every tensor that is alive at once, the result
included. The experts, which a CPU would take minutes over, are on the meta device.
"""

import argparse
import weakref
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_gemlite.formats import grids, hqq, int4, integer_zeros, quantizers
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.methods.names import INT4, PRESETS, Setting

LAYERS = {"qkv_proj": (8192, [8192, 1024, 1024]), "gate_up_proj": (8192, [28672, 28672])}
LAYERS |= {"o_proj": (8192, [8192]), "down_proj": (28672, [8192])}
EXPERTS = (128, 2 * 1536, 4096)
"""Qwen3-235B's gate and up projections."""


_IN_PLACE = {
    getattr(torch.ops.aten, f"{name}_") for name in ["addcmul", "addmv", "addr", "clamp", "div"]
}
_IN_PLACE |= {torch.ops.aten.round_, torch.ops.aten.mul_}
"""They need no memory, and on the meta device are only slow."""


class Peak(TorchDispatchMode):
    """The most bytes that new tensors held at once."""

    def __init__(self, *given: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in given)
        self.held: int = 0
        self.most: int = 0

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if isinstance(func, OpOverload) and func.overloadpacket in _IN_PLACE and args[0].is_meta:
            return args[0]
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.untyped_storage() not in self.seen:
                storage = each.untyped_storage()
                self.seen.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.most = max(self.most, self.held)
        return result

    def _free(self, size: int) -> None:
        self.held -= size


def quantize(weight: torch.Tensor, setting: Setting, parts: list[int]) -> Operands:
    if setting.fit == "importance":
        return grids.quantize(weight, setting.group, None)
    return quantizers.quantize(weight, FORMATS[setting.format], setting.group, parts)


def linear_share(weight: torch.Tensor, setting: Setting, parts: list[int]) -> float:
    peak = Peak(weight)
    with peak:
        operands = quantize(weight, setting, parts)
        if setting.format == "uint4.a16":
            int4.repack(operands, "float")
    return peak.most / weight.nbytes


def experts_share(weight: torch.Tensor, bits: int) -> float:
    peak = Peak(weight)
    with peak:
        integer_zeros.quantize(weight, bits, 64)
    return peak.most / weight.nbytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--steps", type=int, default=1, help="of HQQ; each needs the same memory")
    args = parser.parse_args()
    where = "cuda" if torch.cuda.is_available() else "cpu"
    settings = {FORMATS[setting.format].weights: setting for setting, _ in PRESETS.values()}
    settings[INT4] = PRESETS[INT4].setting
    shares: list[float] = []
    with mock.patch.object(hqq, "_STEPS", args.steps):
        for layer in args.layers:
            k, parts = LAYERS[layer]
            rows = torch.randn(64, k, dtype=torch.bfloat16, device=where) / 50
            weight = rows.repeat(sum(parts) // 64, 1)
            row = {name: linear_share(weight, each, parts) for name, each in settings.items()}
            cells = ", ".join(f"{name} {share:.2f}" for name, share in row.items())
            print(f"{layer} ({weight.nbytes / 2**20:.0f} MiB): {cells}", flush=True)
            shares += row.values()
    stack = torch.empty(EXPERTS, dtype=torch.bfloat16, device="meta")
    for bits in 4, 8:
        shares.append(experts_share(stack, bits))
        print(f"experts in {bits} bits ({stack.nbytes / 2**20:.0f} MiB): {shares[-1]:.2f}")
    return max(shares) > 1


if __name__ == "__main__":
    raise SystemExit(main())
