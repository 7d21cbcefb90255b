"""What `quantize` tells the user when it is done."""

import math
from dataclasses import dataclass
from pathlib import Path

from vllm_gemlite.backend import memory, summary
from vllm_gemlite.calibration.loss import Loss
from vllm_gemlite.export.fitting import Calibration
from vllm_gemlite.export.plan import Plan
from vllm_gemlite.export.trials import Reader


@dataclass
class Report:
    out: Path
    quant_method: str
    plan: Plan
    before: int
    after: int
    unchanged: int
    """The bytes of the weights, and of those among them that are as they were."""
    calibration: Calibration | None
    loss: Loss | str
    """Or why it was not measured."""
    readers: list[Reader]


def render(report: Report) -> str:
    layers = len(report.plan.jobs)
    first = f"Wrote {report.out}: {layers} layers quantized, in the format {report.quant_method}."
    return "\n".join([first, *facts(report)])


def facts(report: Report) -> list[str]:
    """Sentences, for the terminal and for the model card."""
    lines = [_size(report), *_calibration(report.calibration), *layers_left(report.plan)]
    lines += [_loss(report), *read_by(report.readers)]
    if {job.stored.format for job in report.plan.jobs} & {"mxfp4.a16", "mxfp4.fp8"}:
        lines.append(
            "Stock vLLM rounds the activations of MXFP4 layers to 4 bits on Blackwell GPUs. "
            "There, give it --linear-backend marlin."
        )
    if isinstance(report.loss, Loss) and report.loss.is_ruinous:
        lines.append(
            f"WARNING: this has ruined the model. It picks another token than the original "
            f"{1 - report.loss.top1:.0%} of the time. Use a preset with more bits."
        )
    return lines


def layers_left(plan: Plan) -> list[str]:
    lines = []
    if plan.at_load:
        lines.append(f"Left for load time: {summary.grouped(plan.at_load.items())}.")
    if plan.left:
        lines.append(f"Not quantized: {summary.grouped(plan.left.items())}.")
    return lines


def read_by(readers: list[Reader]) -> list[str]:
    able = [reader.program for reader in readers if reader.problem is None]
    lines = [f"Read by: {', '.join(able)}."]
    for program, problem in readers:
        if problem is not None:
            lines.append(f"Not read by {program}: {problem.removesuffix('.')}.")
    return lines


def _size(report: Report) -> str:
    matrices = [matrix for job in report.plan.jobs for matrix in job.matrices]
    weights = sum(math.prod(matrix.view.size) for matrix in matrices)
    bits = 8 * (report.after - report.unchanged) / weights
    return (
        f"Size: {memory.size(report.after)}, from {memory.size(report.before)}. The quantized "
        f"layers take {bits:.2f} bits a weight, and the embeddings and all else "
        f"{memory.size(report.unchanged)}."
    )


def _calibration(calibration: Calibration | None) -> list[str]:
    if calibration is None:
        return []
    lines = []
    if calibration.tokens:
        lines.append(f"Calibrated on {calibration.tokens:,} tokens.")
    if calibration.alone:
        matrices = summary.grouped((name, calibration.cause) for name in calibration.alone)
        lines.append(f"Searched alone, which loses more: {matrices}.")
    return lines


def _loss(report: Report) -> str:
    if isinstance(report.loss, str):
        return f"Loss: not measured, since {report.loss}."
    line = (
        f"Loss: KL divergence {report.loss.kl:.3g} from the original, and the same top token "
        f"{report.loss.top1:.1%} of the time, on {report.loss.tokens:,} tokens of other text."
    )
    if report.plan.at_load:
        line += " The layers left for load time will add to it."
    if not all(job.stored.format.endswith(".a16") for job in report.plan.jobs):
        line += " Rounding the activations will add to it."
    return line
