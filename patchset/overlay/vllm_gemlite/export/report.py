"""What `quantize` tells the user when it is done."""

from dataclasses import dataclass
from pathlib import Path

from vllm_gemlite.backend import memory, summary
from vllm_gemlite.export.plan import Plan
from vllm_gemlite.export.trials import Reader


@dataclass
class Report:
    out: Path
    quant_method: str
    plan: Plan
    before: int
    after: int
    """The bytes of the weights."""
    readers: list[Reader]


def render(report: Report) -> str:
    lines = [
        f"Wrote {report.out}: {len(report.plan.jobs)} layers quantized, in the format "
        f"{report.quant_method}. Weights: {memory.size(report.before)} before, "
        f"{memory.size(report.after)} now.",
        *layers_left(report.plan),
        *read_by(report.readers),
    ]
    if {job.stored.format for job in report.plan.jobs} & {"mxfp4.a16", "mxfp4.fp8"}:
        lines.append(
            "Stock vLLM rounds the activations of MXFP4 layers to 4 bits on Blackwell GPUs. "
            "There, give it --linear-backend marlin."
        )
    return "\n".join(lines)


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
