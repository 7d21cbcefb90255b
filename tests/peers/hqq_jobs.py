"""What the real hqq package and Transformers 4 write. This runs in their environment."""

import sys
from pathlib import Path

import torch
import transformers
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from hqq.models.hf.base import AutoHQQHFModel

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def by_transformers(source, folder, **settings):
    config = transformers.HqqConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float16, device_map="cpu", quantization_config=config
    )
    model.save_pretrained(folder, max_shard_size="200KB")
    return model


def by_hqq(source, folder, save, settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    AutoHQQHFModel.quantize_model(model, settings, compute_dtype=torch.float16, device="cpu")
    getattr(AutoHQQHFModel, save)(model, str(folder))
    return model


def dequantized(layer, dtype=torch.float16):
    """By hqq itself: from 16-bit scales and zeros, but without rounding each step."""
    layer.meta |= {key: layer.meta[key].to(dtype) for key in ("scale", "zero")}
    layer.meta["compute_dtype"] = torch.float32
    return layer.dequantize()


def checkpoints(source, target):
    def settings(bits, group, **more):
        return BaseQuantizeConfig(nbits=bits, group_size=group, **{"axis": 1} | more)

    def tagged(attention, mlp):
        return dict.fromkeys(ATTENTION, attention) | dict.fromkeys(MLP, mlp)

    mixed = tagged({"nbits": 8, "group_size": 64}, {"nbits": 2, "group_size": 16})
    writers = {
        "transformers-mixed": (by_transformers, [], {"dynamic_config": mixed}),
        "transformers-skipping": (by_transformers, [], {"skip_modules": ["lm_head", "down_proj"]}),
        "pickle-rows": (by_hqq, ["save_quantized", settings(4, None)], {}),
        "pickle-floats": (by_hqq, ["save_quantized", settings(4, 64, view_as_float=True)], {}),
        "3-bit": (by_hqq, ["save_quantized", settings(3, 64)], {}),
        "axis-0": (by_transformers, [], {"axis": 0}),
        "unlike": (by_transformers, [], {"dynamic_config": mixed | {MLP[0]: {"nbits": 4}}}),
    }
    for bits, group in {1: 8, 2: 16, 4: 64, 8: 32}.items():
        writers[f"transformers-{bits}"] = by_transformers, [], {"nbits": bits, "group_size": group}
        writers[f"pickle-{bits}"] = by_hqq, ["save_quantized", settings(bits, 32)], {}
        writers[f"safetensors-{bits}"] = by_hqq, ["save_to_safetensors", settings(bits, 64)], {}
    for name, (write, args, kwargs) in writers.items():
        model = write(source, Path(target, name), *args, **kwargs)
        layers = (each for each in model.named_modules() if isinstance(each[1], HQQLinear))
        torch.save({key: dequantized(layer) for key, layer in layers}, Path(target, f"{name}.pt"))


def weights(source, target, bits, group):
    """Each projection of a model, quantized with hqq's defaults and dequantized again."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    config, result = BaseQuantizeConfig(nbits=int(bits), group_size=int(group), axis=1), {}
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            layer = HQQLinear(module, config, compute_dtype=module.weight.dtype, device="cpu")
            result[name] = dequantized(layer, layer.compute_dtype)
    torch.save(result, target)


def read(folder, target):
    """The weights that Transformers finds in a checkpoint, and its logits.

    This version loads any HQQ layer in float32, its own too, so the rest must be in float32.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu"
    )
    logits = model(torch.arange(3, 23)[None]).logits.detach()
    layers = (each for each in model.named_modules() if isinstance(each[1], HQQLinear))
    torch.save((logits, {name: dequantized(layer) for name, layer in layers}), target)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
