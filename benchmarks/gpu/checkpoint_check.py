"""Have `quantize` write its default checkpoint, serve it with each backend, and check the logprobs.

The reference is Transformers on the same checkpoint, whose scales have both signs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import exact_models
import expert_check

_GROUP = 128
"""Machete has no kernel for the default groups of 32."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backends", nargs="+", default=["gemlite", "marlin", "machete", "humming"]
    )
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for `LLM`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        original = Path(scratch, "original")
        exact_models.write(exact_models.MODELS["wide"], original)
        _add_tokenizer(original)
        presets = {
            backend: f"A16W4_INT4:{_GROUP}" if backend == "machete" else "A16W4_INT4"
            for backend in args.backends
        }
        checkpoints = {
            preset: pool.submit(_quantize, original, preset) for preset in set(presets.values())
        }
        folders = {backend: checkpoints[preset].result() for backend, preset in presets.items()}
        networks = {
            folder: transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            for folder in set(folders.values())
        }
        answers = {
            backend: pool.submit(
                expert_check.serve, folder, backend, _flags(backend) | args.options
            )
            for backend, folder in folders.items()
        }
        wrong = 0
        for backend, future in answers.items():
            answer, network = future.result(), networks[folders[backend]]
            passed, detail = expert_check.judge(answer, network, presets[backend])
            # vLLM falls back on another kernel where the backend's declines.
            if isinstance(answer, expert_check.Answer) and backend not in answer.linear.lower():
                passed = False
            print(f"{backend:8} {'right' if passed else 'WRONG'}: {detail}", flush=True)
            wrong += not passed
    return 1 if wrong else 0


def _flags(backend: str) -> dict[str, str]:
    """Stock's backends read the checkpoint as stock vLLM does."""
    if backend == "gemlite":
        return {}
    return {"linear_backend": backend, "quantization": "compressed-tensors"}


def _add_tokenizer(folder: Path) -> None:
    """Of ASCII characters, none of which is the loud token."""
    letters = {chr(number): number for number in range(exact_models.LOUD_TOKEN)}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)


def _quantize(original: Path, preset: str) -> Path:
    out = original.with_name(preset.replace(":", "-"))
    command = [sys.executable, "-m", "vllm_gemlite", "quantize", str(original)]
    subprocess.run([*command, "--preset", preset, "--out", str(out)], check=True)
    scales = load_file(out / "model.safetensors")["model.layers.0.self_attn.q_proj.weight_scale"]
    if not scales.min() < 0 < scales.max():
        sys.exit("The scales all have one sign, so this would not check the other.")
    return out


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
