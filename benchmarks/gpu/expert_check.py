"""Serve tiny mixtures of experts under each preset, with CUDA graphs, and check their logprobs."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import exact_models
from exact_models import LOUD_TOKEN, MODELS
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods.names import PRESETS, Setting

TOLERANCES = {
    "a16": 0.03,
    "int8": 0.06,
    **dict.fromkeys(["fp8", "fp8_block", "mxfp8"], 0.12),
    **dict.fromkeys(["mxfp4", "nvfp4"], 0.38),
}
"""Of a request's mean relative error, by the type of the preset's activations.

A test holds each between rounding and the known faults.
"""
_LENGTHS = (70, 33, 9, 5)
"""With the loud request, five decode together, in a graph that is padded to eight."""
_SECONDS = 900
_ENGINE = Path(__file__).with_name("expert_engine.py")


@dataclass
class Outcome:
    model: str
    preset: str
    passed: bool
    detail: str


@dataclass
class Answer:
    """What expert_engine.py saves. It names the kernels that ran."""

    experts: str
    linear: str
    replies: list[dict[str, Any]]


@dataclass
class EngineFailure:
    end_of_log: list[str]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    presets = [preset.upper() for preset in PRESETS]
    parser.add_argument("--presets", nargs="+", type=str.upper, choices=presets, default=presets)
    parser.add_argument("--jobs", type=int, default=1, help="how many engines share the GPU")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for `LLM`")
    parser.add_argument("--out", type=Path, help="a folder for experts.json")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        folders = {model: Path(scratch, model) for model in args.models}
        networks = {model: exact_models.write(MODELS[model], folders[model]) for model in folders}
        cases = [
            pool.submit(check, folders[model], networks[model], preset, args.options)
            for model in folders
            for preset in dict.fromkeys(args.presets)
        ]
        try:
            for case in as_completed(cases):
                outcomes.append(case.result())
                _report(outcomes, args.out)
        finally:
            pool.shutdown(cancel_futures=True)
    passed = sum(outcome.passed for outcome in outcomes)
    print(f"{passed} of {len(outcomes)} cases are right")
    return 0 if passed == len(outcomes) else 1


def prompts() -> list[list[int]]:
    """The last is only there to disturb the others, and is not checked."""
    generator = torch.Generator().manual_seed(0)
    ordinary = [torch.randint(LOUD_TOKEN, (n,), generator=generator).tolist() for n in _LENGTHS]
    return [*ordinary, [LOUD_TOKEN] * 3]


def check(folder: Path, network: Any, preset: str, options: dict[str, Any]) -> Outcome:
    """Start an engine on the checkpoint, and compare its replies with the network's."""
    options = {"quantization": preset} | options
    if not MODELS[folder.name].quantizes_attention:
        options["quantization_config"] = {"ignore": ["*.self_attn.*"]}
    return Outcome(folder.name, preset, *judge(serve(folder, preset, options), network, preset))


def serve(folder: Path, case: str, options: dict[str, Any]) -> Answer | EngineFailure:
    result = folder.with_name(f"{folder.name}-{case}.json")
    options = {"model": str(folder)} | options
    command = [sys.executable, str(_ENGINE), json.dumps(options), str(prompts()), str(result)]
    log = result.with_suffix(".log")
    with log.open("w") as file:
        try:
            subprocess.run(command, stdout=file, stderr=file, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"\nNo reply after {_SECONDS} s.", file=file)
    if not result.exists():
        return EngineFailure(log.read_text(errors="replace").splitlines()[-40:])
    return Answer(**json.loads(result.read_text()))


def judge(answer: Answer | EngineFailure, network: Any, preset: str) -> tuple[bool, str]:
    """Whether the replies are the network's, and a line that says how near they are."""
    if isinstance(answer, EngineFailure):
        return False, "\n    ".join(["the engine failed:", *answer.end_of_log])
    prefill, decoding = worst_errors(network, answer.replies)
    tolerance = tolerance_for(preset)
    errors = f"{prefill:.1%} in prefill and {decoding:.1%} in decoding, of {tolerance:.0%} allowed"
    kernels = f"experts: {answer.experts}; linear layers: {answer.linear}"
    return max(prefill, decoding) < tolerance, f"{errors}; {kernels}"


def tolerance_for(preset: str) -> float:
    return TOLERANCES[FORMATS[Setting.parse(preset).format].activations]


def worst_errors(network: Any, replies: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """The largest of the requests' mean errors: in prefill, and in the steps after it."""
    prefill, decoding = [], []
    for length, reply in zip(_LENGTHS, replies[:-1], strict=True):
        errors = exact_models.error(network, reply["tokens"], torch.tensor(reply["logprobs"]))
        prefill.append(errors[:length].mean().item())
        decoding.append(errors[length:].mean().item())
    return max(prefill), max(decoding)


def _report(outcomes: list[Outcome], out: Path | None) -> None:
    """Called after each case, so that a killed run leaves what it had."""
    last = outcomes[-1]
    verdict = "right" if last.passed else "WRONG"
    print(f"{last.model:8} {last.preset:23} {verdict}: {last.detail}", flush=True)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "experts.json").write_text(json.dumps(list(map(asdict, outcomes)), indent=1))


if __name__ == "__main__":
    sys.exit(main())
