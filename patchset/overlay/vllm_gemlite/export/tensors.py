"""The tensors of the new checkpoint, made one layer or one expert at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch

from vllm_gemlite.export.plan import Job, Matrix
from vllm_gemlite.formats import feedback, integer_zeros, layouts, quantizers, slicing
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.formats.integer_zeros import PackedIntegers
from vllm_gemlite.layers import weight_checks
from vllm_gemlite.layers.decisions import Decision
from vllm_gemlite.methods.names import Setting

Read = Callable[[str], torch.Tensor]
Fitted = Callable[[str], PackedIntegers | None]
Tensors = Iterator[tuple[str, torch.Tensor]]


def generate(
    names: Iterable[str],
    read: Read,
    jobs: list[Job],
    where: torch.device,
    dtype: torch.dtype,
    progress: Callable[[int], object] = lambda _weights: None,
    fitted: Fitted = lambda _module: None,
) -> Tensors:
    """Keep the order of `names`. On the meta device, the tensors have only shapes and types."""
    owners = {each.source: job for job in jobs for each in job.matrices}
    done = set()

    def weight_of(job: Job, matrix: Matrix) -> torch.Tensor:
        weight = matrix.view.select(read(matrix.source)).to(where, dtype).contiguous()
        if not weight.is_meta:
            weight_checks.check_finite({"weight": weight}, Decision(job.name))
        return weight

    for name in names:
        job = owners.get(name)
        if job is None:
            tensor = read(name)
            yield name, tensor
            progress(tensor.numel())
        elif job.name not in done:
            done.add(job.name)
            for matrix, tensors in _stored(job, functools.partial(weight_of, job), fitted):
                yield from ((f"{matrix.module}.{key}", each) for key, each in tensors.items())
                progress(matrix.view.size[0] * matrix.view.size[1])


_Stored = Iterator[tuple[Matrix, layouts.Tensors]]


def _stored(job: Job, weight_of: Callable[[Matrix], torch.Tensor], fitted: Fitted) -> _Stored:
    if not (job.stored.symmetric or job.stored.experts):
        yield from _linear(job, weight_of)
        return
    blanks: dict[torch.Size, layouts.Tensors] = {}
    for matrix in job.matrices:
        weight = weight_of(matrix)
        tensors = blanks.get(weight.shape)
        if tensors is None:
            packed = fitted(matrix.module) or _alone(weight, job.stored.setting)
            tensors = layouts.write_integers(packed, FORMATS[job.stored.format].bits)
        if weight.is_meta:
            blanks[weight.shape] = tensors
        yield matrix, tensors


def _alone(weight: torch.Tensor, setting: Setting) -> PackedIntegers:
    if setting.fit == "symmetric":
        return feedback.quantize_alone(weight, setting.group).packed()
    bits = FORMATS[setting.format].bits
    return integer_zeros.quantize(weight, bits, setting.group, slicing.MOST_WEIGHTS)


def _linear(job: Job, weight_of: Callable[[Matrix], torch.Tensor]) -> _Stored:
    weight = torch.cat([weight_of(each) for each in job.matrices])
    format, row = FORMATS[job.stored.format], 0
    if weight.is_meta:
        operands = _blank(weight.shape, weight.dtype, job.stored.setting)
    else:
        operands = quantizers.quantize(weight, format, job.stored.group, job.widths)
    del weight
    for matrix in job.matrices:
        rows = slice(row, row + matrix.view.size[0])
        tensors = layouts.write(operands, format, rows)
        if matrix.transposed and "weight" in tensors:  # vLLM transposes whatever has that name.
            tensors["weight"] = tensors["weight"].T
        yield matrix, tensors
        row = rows.stop


@functools.cache
def _blank(size: torch.Size, dtype: torch.dtype, setting: Setting) -> Operands:
    weight = torch.empty(size, dtype=dtype, device="meta")
    return quantizers.quantize(weight, FORMATS[setting.format], setting.group)
