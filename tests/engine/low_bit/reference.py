"""Dequantize, then multiply, in float64. This shares no code with what it checks."""

import torch

from vllm_gemlite.formats.catalog import Operands

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def pack(values, bits=4, order=None):
    """Neighbours in the last dimension to an int32."""
    places = values.long().reshape(*values.shape[:-1], -1, 32 // bits)
    return (places[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def random_layer(format, dtype, inputs, outputs, group=-1, symmetric=False, calibrated=True):
    """Operands whose scales differ widely, so that using a neighbour's shows."""

    def sizes(*shape):
        return torch.exp2(3 * torch.rand(shape)) / (3 * inputs**0.5)

    input_scale = None
    if format.activations == "fp8_static" or (format.activations == "nvfp4" and calibrated):
        input_scale = torch.tensor(2.5 / 448 / (6 if format.bits == 4 else 1))  # Some saturate.
    if format.packed_integers:
        levels, shape = 2**format.bits, (1 if group == -1 else inputs // group, outputs)
        weight = pack(torch.randint(levels, (outputs, inputs)), format.bits).T.contiguous()
        zeros = (torch.rand(shape) * (levels - 1)).to(dtype)
        middle = torch.tensor(levels // 2, dtype=torch.int32)
        scales = sizes(*shape) / levels
        if symmetric:  # A quantizer may negate a scale, to give the extra level to the other side.
            scales = scales.copysign(torch.randn(shape))
        return Operands(weight, scales.to(dtype), middle if symmetric else zeros)
    if format.bits == 4:
        weight, spread = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8), 3
    elif format.weights == "int8":
        weight, spread = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), 70
    else:
        weight, spread = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(FP8), 100
    weight_scale = None
    if format.weights == "nvfp4":
        weight_scale = torch.tensor(1 / (100 * spread * inputs**0.5))
        scales = (sizes(inputs // 16, outputs) / spread / weight_scale).to(FP8).T
    elif format.microscaled_group:
        scales = ((sizes(inputs // 32, outputs) / spread).log2().round() + 127).to(torch.uint8).T
    elif format.weights == "fp8_block":
        scales = sizes(-(-outputs // 128), -(-inputs // 128)).T / spread
    else:
        scales = sizes(1, outputs) / spread
    return Operands(weight.T, scales, None, weight_scale, input_scale)


def to(device, operands):
    return Operands(*(each if each is None else each.to(device) for each in operands))


def dequantize(format, operands):
    """Outputs by inputs."""
    weight, scales, zeros, weight_scale, _ = to("cpu", operands)
    weight = weight.T
    if format.per_word > 1:
        shifts = torch.arange(format.per_word) * format.bits
        weight = (weight.long()[..., None] >> shifts & 2**format.bits - 1).flatten(1)
    outputs, inputs = weight.shape

    def spread(each):
        return each.double().repeat_interleave(inputs // each.shape[1], 1)

    if format.packed_integers:
        return (weight - (spread(zeros.T) if zeros.dim() else zeros)) * spread(scales.T)
    values = torch.cat([FP4, -FP4])[weight] if format.bits == 4 else weight.double()
    if format.weights == "nvfp4":
        return values * spread(scales) * weight_scale.double()
    if format.microscaled_group:
        return values * torch.exp2(spread(scales) - 127)
    if format.weights == "fp8_block":
        return values * scales.T[torch.arange(outputs) // 128][:, torch.arange(inputs) // 128]
    return values * scales.T


def quantize_activations(x, kind, scale=None, nudge=1.0):
    """What the kernels multiply by. Each value is times `nudge` just before it is rounded."""
    if kind == "nvfp4" and scale is None:
        sizes = x.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
        return quantize_activations(x / sizes, kind, 1 / (6 * 448), nudge) * sizes
    x = x.double()

    def largest(group):
        padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % group))
        each = padded.unflatten(-1, (-1, group)).amax(-1)
        return each.repeat_interleave(group, -1)[..., : x.shape[-1]]

    def fp8(values):
        return (values * nudge).clamp(-448, 448).to(FP8).double()

    def fp4(values):
        return FP4[torch.bucketize(values.abs() * nudge, (FP4[1:] + FP4[:-1]) / 2)] * values.sign()

    def int8(values):
        return (values * nudge).round()

    if kind == "a16":
        return x
    if kind == "nvfp4":
        rounding, step = fp4, fp8(largest(16) / 6 / scale) * scale
    elif kind.startswith("mx"):
        rounding, top = (fp4, 6) if kind == "mxfp4" else (fp8, 448)
        step = (largest(32) / top).log2().ceil().exp2()
    elif kind == "fp8_static":
        rounding, step = fp8, scale.double()
    else:
        rounding, top = (int8, 127) if kind == "int8" else (fp8, 448)
        step = largest(128 if kind == "fp8_block" else x.shape[-1]) / top
    step = step.clamp(min=1e-30)
    return rounding(x / step) * step


def error(actual, x, weight, kind="a16", scale=None, on_blackwell=False):
    """The worst element's error, in units of the type's precision and of that element's usual size.

    An activation on the edge between two codes may take either.
    """
    x, actual = x.cpu(), actual.cpu()
    scale = None if scale is None else scale.cpu()
    assert (actual.dtype, actual.shape) == (x.dtype, (*x.shape[:-1], len(weight)))
    # Blackwell rounds to float16 on the way to FP4.
    edge = 1e-3 if "fp4" in kind and (on_blackwell or torch.cuda.is_available()) else 1e-5
    exact, *edges = (quantize_activations(x, kind, scale, 1 + e) for e in (0, edge, -edge))
    slack = sum((each - exact).abs() for each in edges) @ weight.abs().T
    usual = (exact.square() @ weight.square().T).sqrt().clamp(min=1e-4)
    beyond = ((actual.double() - exact @ weight.T).abs() - slack) / usual
    return beyond.nan_to_num(torch.inf).max().item() / torch.finfo(x.dtype).eps


TOLERANCE = 12
"""Rounding alone comes to about 2, and to more when many programs add to one output."""
