"""SmolLM2's perplexity under each preset, on the weights as gemlite's kernels would read them.

It prints the table in docs/presets.md, and fails unless int4 equals the hqq package's.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import tiny_models
from checkpoints import projections
from low_bit import reference
from peers import HERE, with_hqq
from server import SMOL
from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods.names import PRESETS

TEXT = HERE.parents[1] / "LICENSE"
TOKENS = 1024


@torch.inference_mode()
def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    text = " ".join(TEXT.read_text().split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
    layers = projections(model)
    original = {name: layer.weight.bfloat16() for name, layer in layers.items()}

    def perplexity(weights, activations="a16"):
        def rounded(_layer, inputs):
            return reference.quantize_activations(inputs[0], activations).float()

        hooks = [layer.register_forward_pre_hook(rounded) for layer in layers.values()]
        for name, layer in layers.items():
            layer.weight.copy_(weights[name])
        loss = model(tokens, labels=tokens).loss
        for hook in hooks:
            hook.remove()
        return loss.exp().item()

    print(f"16 bits: {perplexity(original):.2f}", flush=True)
    results = {}
    for preset, (name, group) in PRESETS.items():
        format = FORMATS[name]
        weights = {
            key: reference.dequantize(format, quantizers.quantize(weight, format, group)).float()
            for key, weight in original.items()
        }
        results[preset] = perplexity(weights)
        line = f"{preset.upper()}: {results[preset]:.2f}"
        if format.activations != "a16":
            line += f", and {perplexity(weights, format.activations):.2f} with its activations"
        print(line, flush=True)
    as_experts = {key: tiny_models.as_expert(weight) for key, weight in original.items()}
    print(f"int4 with integer zeros, as experts get it: {perplexity(as_experts):.2f}")
    with tempfile.TemporaryDirectory() as folder:
        with_hqq("weights", SMOL, Path(folder, "hqq.pt"), 4, 64)
        theirs = perplexity(torch.load(Path(folder, "hqq.pt")))
    print(f"int4 by the hqq package: {theirs:.4f}, against {results['a16w4_int4_hqq']:.4f}")
    return abs(theirs / results["a16w4_int4_hqq"] - 1) > 1e-4


if __name__ == "__main__":
    sys.exit(main())
