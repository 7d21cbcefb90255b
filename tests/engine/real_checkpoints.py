"""Checkpoints that real quantizers wrote, and a program that serves each on the real engine.

`tests/quantizers/write.py` makes them. Importing vLLM takes longer than serving one does, so the
engines take turns in one process.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

_ROOT = Path(__file__).parents[1] / "quantizers"
NAMES = sorted(path.name for path in (_ROOT / "checkpoints").iterdir())


def folder_of(name):
    return _ROOT / "checkpoints" / name


def recorded(name):
    """What the quantizer's own runtime computed: logprobs, and each layer's input and output."""
    return load_file(_ROOT / "recorded" / f"{name}.safetensors")


def copy_with(name, folder, damage=lambda tensors: None):
    """A copy, with its tensors changed in place by `damage`."""
    shutil.copytree(folder_of(name), folder)
    tensors = load_file(folder / "model.safetensors")
    damage(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def run_layers(model, expected):
    """For each of our layers, its format and its output for the input that was recorded."""
    from loading import FUSED, gemlite_layers
    from low_bit import DEVICE
    from vllm_gemlite.layers.decisions import kernel_of

    results = {}
    for name, layer in gemlite_layers(model).items():
        parent, dot, leaf = name.rpartition(".")
        parts = [parent + dot + part for part in FUSED.get(leaf, [leaf])]
        x = expected[f"{parts[0]}.input"].to(DEVICE, layer.params_dtype)
        wanted = torch.cat([expected[f"{part}.output"] for part in parts], 1)
        actual = layer.quant_method.apply(layer, x)[:, : wanted.shape[1]]  # An lm_head is padded.
        results[name] = kernel_of(layer).format.name, actual.cpu().float(), wanted.float()
    return results


def _serve(name):
    from vllm import LLM, SamplingParams

    import offline
    from vllm_gemlite.backend import summary

    tokens = recorded(name)["tokens"].tolist()
    options = {"linear_backend": "gemlite", "gemlite_autotune": "off", "enforce_eager": True}
    options |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**22}
    llm = LLM(str(folder_of(name)), **offline.SMALL, **options)
    try:
        with tempfile.TemporaryDirectory() as state:
            try:
                refusal = llm.llm_engine.engine_core.save_sharded_state(state)
            except ValueError as error:
                refusal = str(error)
            saved = [path.name for path in Path(state).iterdir()]
        wanted = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (reply,) = llm.generate({"prompt_token_ids": tokens}, wanted, use_tqdm=False)
        places = zip(reply.prompt_logprobs[1:], tokens[1:], strict=True)
        return {
            "logprobs": torch.tensor([place[token].logprob for place, token in places]),
            "line": llm.apply_model(lambda model: summary.line(list(model.modules())))[0],
            "refusal": refusal,
            "saved": saved,
        }
    finally:
        llm.llm_engine.engine_core.shutdown()


def main(results, *names):
    """Save what each engine gives. One that fails leaves its traceback."""
    import traceback

    import tiny_models
    from layers import without_warm_up

    tiny_models.register({"Qwen3ForCausalLM", "Qwen3MoeForCausalLM"})
    for name in names:
        try:
            # vLLM's collections would take five times as long as all else.
            with without_warm_up(), mock.patch("gc.collect"):
                torch.save(_serve(name), Path(results, name))
        except Exception:
            torch.save(traceback.format_exc(), Path(results, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
