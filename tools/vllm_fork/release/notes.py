"""Release notes, from the series and the gate's verdicts."""

from vllm_fork import markup
from vllm_fork.build import delta
from vllm_fork.gate import reports
from vllm_fork.patchset.fork import Patchset
from vllm_fork.release.contents import Contents, Member


def render(contents: Contents, private_repository: str | None) -> str:
    """Return the release notes as Markdown. A private repository's files need `gh` to download."""
    main = contents.members[0].wheel

    def block(command: str, *files: str) -> list[str]:
        commands = [" ".join([command, *files])]
        if private_repository:
            download = f"gh release download {contents.tag} --repo {private_repository}"
            commands.insert(0, " --pattern ".join([download, *files]))
        return markup.block(commands, "sh")

    lines = [
        f"# vllm {markup.text(main.version)}",
        "",
        "A modified vLLM, not a release of the vLLM project. "
        f"It is built from commit {contents.commit}.",
        "",
        *block("pip install", *(path.name for path in main.paths)),
        "",
    ]
    if name := contents.members[0].delta:
        lines += ["Or turn a stock install of the same release into this build:", ""]
        lines += block("python", name)
    else:
        lines.append(delta.NONE_FROM_SOURCE)
    if len(contents.members) == 1 and not main.variant:
        lines += ["", "## Tests", "", *_tests(contents.members[0])]
    else:
        lines += _wheels(contents)
    lines += _parked(contents.patchset) + _changes(contents.patchset)
    return "\n".join(lines) + "\n"


def _wheels(contents: Contents) -> list[str]:
    rows = [
        (
            member.wheel.path.name,
            _vllm(member),
            member.architecture,
            member.options or "(default)",
            "; ".join(", ".join(v.hardware.gpus) or "CPU testbed" for v in member.verdicts)
            or "Not gated",
        )
        for member in contents.members
    ]
    headings = ["Wheel", "vLLM", "Architecture", "Built with", "Gated on"]
    lines = ["", "## Wheels", "", *markup.table(headings, rows)]
    for member in contents.members:
        lines += ["", f"### {markup.text(member.wheel.path.name)}", "", *_tests(member), ""]
        constraints = markup.text(contents.constraints_file(member))
        lines.append(f"To install it from an index, pass {constraints} as the constraints file.")
        lines += [f"It requires {markup.text(path.name)}." for path in member.packages]
        if member.delta:
            lines.append(f"Its delta is {markup.text(member.delta)}.")
        else:
            lines.append(delta.NONE_FROM_SOURCE)
        if absent := _absent_patches(contents.patchset, member):
            lines += ["", f"It is built without these patches: {markup.text(', '.join(absent))}."]
    return lines


def _vllm(member: Member) -> str:
    pin = member.wheel.vllm
    return pin["version"] or pin["rev"] or pin["commit"][:12]


def _tests(member: Member) -> list[str]:
    if not member.verdicts:
        return ["**This wheel was not gated.**"]
    had_gpu = any(verdict.hardware.gpus for verdict in member.verdicts)
    return [
        "A GPU was part of the gate." if had_gpu else "**No GPU was part of the gate.**",
        "",
        *(f"- {markup.text(reports.headline(verdict))}" for verdict in member.verdicts),
    ]


def _absent_patches(patchset: Patchset, member: Member) -> list[str]:
    return [
        f"{name}/{patch.name}"
        for name, series in patchset.series.items()
        for patch in series.patches
        if patch.name not in member.wheel.patches.get(name, [])
    ]


def _parked(patchset: Patchset) -> list[str]:
    rows = [
        (f"{name}/{patch.name}", patch.patch.description.subject, patch.reason, patch.pin)
        for name, series in patchset.series.items()
        for patch in series.parked
    ]
    if not rows:
        return []
    table = markup.table(["Patch", "Subject", "Why it is parked", "Last applied to"], rows)
    return ["", "## Parked patches", "", "**These are in no wheel of this release.**", "", *table]


def _changes(patchset: Patchset) -> list[str]:
    lines = []
    for name, series in patchset.series.items():
        rows = [
            (description.subject, _reason(description.body), description.upstream_status or "")
            for description in (patch.description for patch in series.patches)
        ]
        lines += ["", f"## Changes to {markup.text(str(patchset.config.pins[name]))}", ""]
        lines += markup.table(["Patch", "Why", "Upstream status"], rows) if rows else ["None."]
    return lines


def _reason(body: str) -> str:
    first = body.partition("\n\n")[0]
    return "" if first.lower().startswith("upstream-status:") else first
