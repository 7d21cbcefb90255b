"""Release notes, from the series and the gate's verdicts."""

from vllm_fork import markup
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.gate import reports
from vllm_fork.gate.verdict import Verdict
from vllm_fork.patchset.fork import Patchset


def render(patchset: Patchset, wheel: BuiltWheel, commit: str, verdicts: list[Verdict]) -> str:
    """Return the release notes as Markdown."""
    had_gpu = any(verdict.hardware.gpus for verdict in verdicts)
    pins = patchset.config.pins
    lines = [
        f"# vllm {markup.text(wheel.version)}",
        "",
        f"A modified vLLM, not a release of the vLLM project. It is built from commit {commit}.",
        "",
        *markup.block([f"pip install {wheel.path.name}"], "sh"),
        "",
        "## Tests",
        "",
        "A GPU was part of the gate." if had_gpu else "**No GPU was part of the gate.**",
        "",
        *(f"- {markup.text(reports.headline(verdict))}" for verdict in verdicts),
    ]
    for name, series in patchset.series.items():
        rows = [
            (each.subject, _reason(each.body), each.upstream_status or "")
            for each in (patch.description for patch in series.patches)
        ]
        lines += ["", f"## Changes to {markup.text(str(pins[name]))}", ""]
        lines += markup.table(["Patch", "Why", "Upstream status"], rows) if rows else ["None."]
    return "\n".join(lines) + "\n"


def _reason(body: str) -> str:
    first = body.partition("\n\n")[0]
    return "" if first.lower().startswith("upstream-status:") else first
