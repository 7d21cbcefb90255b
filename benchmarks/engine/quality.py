"""KL divergence and top-1 agreement against the 16-bit model, for our methods and for others'.

Transformers computes both in float32, on the dequantized weights. The text, evaluation.jsonl, is
used for nothing else. It exits with 1 if a target is missed.
"""

import argparse
import functools
import importlib.util
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import peer_quantizers
import torch
from transformers.pytorch_utils import Conv1D

from low_bit import reference
from vllm_gemlite.calibration import importance, loss, texts
from vllm_gemlite.calibration.importance import Importance
from vllm_gemlite.calibration.streaming import Read
from vllm_gemlite.export import measuring, pipeline, planning, source
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.original import Original
from vllm_gemlite.export.plan import Job, Matrix, Plan
from vllm_gemlite.formats import dequantizing, grids, integer_zeros, layouts, quantizers, slicing
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods import names

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"]
MODELS += ["distilbert/distilgpt2", "EleutherAI/pythia-160m"]
MODELS += ["ibm-granite/granite-3.1-1b-a400m-instruct"]
TEXT = Path(__file__).with_name("evaluation.jsonl")
DEFAULT, HQQ = "quantize", "a16w4_int4_hqq"
PEERS = ["rounding", "sinq", "q4_k", "q4_k_imatrix"]
TARGETS = {DEFAULT: 0.4, names.INT4: 0.5}
"""The most KL on SMOL, as a share of HQQ's. On other models it is 1."""

Results = dict[str, dict[str, dict[str, float]]]
Quantizer = Callable[[Job, Matrix, torch.Tensor], torch.Tensor]


class Subject:
    """A model, and the methods on it. All take the matrices that the HQQ preset takes."""

    def __init__(self, name: str, scratch: Path, ggml: Path | None) -> None:
        self.folder, self.scratch, self.ggml = source.download(name, None), scratch, ggml
        self.old = source.Source(self.folder)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.original = Original(self.old, device, trust_remote_code=False)
        self.rows = self.original.rows(texts.read(TEXT), loss.ROWS, loss.LENGTH)
        self.logits = loss.logits_of(self.original.model, self.old.read, self.rows)
        planned = planning.make(self.folder, self.old.blanks, self.options(HQQ))
        self.plan, self.dtype = planned.plan, planned.dtype
        assert not self.plan.at_load, self.plan.at_load

    def options(self, preset: str) -> Options:
        return Options(str(self.folder), preset, self.scratch / preset, measure=False)

    def can_run(self, method: str) -> bool:
        if method == "sinq":
            return importlib.util.find_spec("sinq") is not None
        if method.startswith("q4_k"):
            return self.ggml is not None
        # The card decides what experts get under the other presets.
        has_experts = any(job.stored.experts for job in self.plan.jobs)
        return not has_experts or method in (DEFAULT, names.INT4, HQQ, *PEERS)

    def measure(self, method: str) -> dict[str, float]:
        start = time.process_time()
        read = self.written() if method == DEFAULT else self.changed(self.quantizer(method))
        seconds = time.process_time() - start
        with ExitStack() as hooks:
            if method in names.PRESETS:
                self.round_activations(names.PRESETS[method].setting.format, hooks)
            result = loss.between(self.logits, loss.logits_of(self.original.model, read, self.rows))
        return {"kl": round(result.kl, 4), "top1": round(result.top1, 3), "seconds": round(seconds)}

    def written(self) -> Read:
        options = self.options(names.INT4)
        pipeline.run(options)
        plan: Plan = planning.make(self.folder, self.old.blanks, options).plan
        return measuring.as_original(self.old, source.Source(options.out), plan.jobs)

    def changed(self, quantize: Quantizer) -> Read:
        tensors: dict[str, torch.Tensor] = {}
        for job in self.plan.jobs:
            for matrix in job.matrices:
                if matrix.source not in tensors:
                    tensors[matrix.source] = self.old.read(matrix.source).to(
                        torch.float32, copy=True
                    )
                weight = matrix.view.select(tensors[matrix.source])
                weight.copy_(quantize(job, matrix, weight.to(self.dtype).contiguous()))
        return lambda name: tensors[name] if name in tensors else self.old.read(name)

    def quantizer(self, method: str) -> Quantizer:
        measured = Importance({}, {})
        if method in (names.INT4, "q4_k_imatrix"):
            text = texts.read(texts.CALIBRATION)
            rows = self.original.rows(text, importance.ROWS, importance.LENGTH)
            measured = importance.measure(self.original.model, self.old.read, rows)
        if method in names.PRESETS:
            return functools.partial(_with_preset, method, measured)
        if method == "rounding":
            return lambda _job, _matrix, weight: peer_quantizers.plain_rounding(weight)
        if method == "sinq":
            return lambda _job, _matrix, weight: peer_quantizers.sinq(weight)
        assert self.ggml is not None
        ggml = peer_quantizers.Ggml(self.ggml)
        return lambda job, matrix, weight: ggml.quantize(weight, _importance(measured, job, matrix))

    def round_activations(self, format: str, hooks: ExitStack) -> None:
        kind, model = FORMATS[format].activations, self.original.model
        quantized = {matrix.source for job in self.plan.jobs for matrix in job.matrices}

        def rounded(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            if kind == "a16" or quantized.isdisjoint(
                model.sources_of(layer.get_parameter("weight"))
            ):
                return inputs[0]
            values: torch.Tensor = reference.quantize_activations(inputs[0].cpu(), kind)
            return values.to(inputs[0])

        for layer in model.model.modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                hooks.enter_context(layer.register_forward_pre_hook(rounded))


def _importance(measured: Importance, job: Job, matrix: Matrix) -> torch.Tensor | None:
    if not job.stored.experts:
        return measured.matrices.get(matrix.source)
    if matrix.module.endswith(("down_proj", "w2")):
        return None
    return measured.experts.get(importance.block_of(job.name))


def _with_preset(
    preset: str, measured: Importance, job: Job, matrix: Matrix, weight: torch.Tensor
) -> torch.Tensor:
    setting, known = names.PRESETS[preset].setting, _importance(measured, job, matrix)
    format = FORMATS[setting.format]
    if job.stored.experts:
        packed = integer_zeros.quantize(weight, 4, job.stored.group, slicing.MOST_WEIGHTS, known)
        return dequantizing.dequantize(layouts.write_integers(packed, 4), format)
    if preset == names.INT4:
        operands = grids.quantize(weight, setting.group, known)
    else:
        operands = quantizers.quantize(weight, format, setting.group)
    values: torch.Tensor = reference.dequantize(format, operands)
    return values


def misses(results: Results) -> list[str]:
    lines = []
    for model, rows in results.items():
        for method in TARGETS.keys() & rows.keys() if HQQ in rows else ():
            ratio, most = rows[method]["kl"] / rows[HQQ]["kl"], 1.0
            if model == SMOL:
                most = TARGETS[method]
            if ratio > most:
                lines.append(f"On {model}, {method} has {ratio:.2f} of HQQ's KL, not {most}.")
    return lines


@torch.no_grad()
def main() -> int:
    methods = [HQQ, DEFAULT, *(name for name in names.PRESETS if name != HQQ), *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--ggml", type=Path, help="llama.cpp's libggml-base.so")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    results: Results = defaultdict(dict)
    if args.json and args.json.exists():
        results.update(json.loads(args.json.read_bytes()))
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            subject = Subject(model, Path(scratch), args.ggml)
            for method in filter(subject.can_run, args.methods):
                row = results[model][method] = subject.measure(method)
                figures = f"KL {row['kl']:.4f}, top-1 {row['top1']:.1%}, {row['seconds']} CPU s"
                print(f"{model}, {method}: {figures}", flush=True)
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1) + "\n")
    missed = misses(results)
    print(*missed, sep="\n")
    return bool(missed)


if __name__ == "__main__":
    raise SystemExit(main())
