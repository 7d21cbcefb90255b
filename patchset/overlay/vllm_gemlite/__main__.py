"""`python -m vllm_gemlite`: show or check the installed wheel, or run one of its commands."""

import argparse
import base64
import csv
import hashlib
import json
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m vllm_gemlite", description="Show what the installed vLLM wheel holds."
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="print the wheel's manifest")
    action.add_argument("--verify", action="store_true", help="check every installed file")
    parser.set_defaults(command=None)
    if find_spec("vllm_gemlite._commands"):
        from vllm_gemlite import _commands

        _commands.add_to(parser)
    args = parser.parse_args()
    if args.command and args.verify:
        parser.error(f"--verify does not go with {args.command}")
    if args.command:
        status: int = args.run(args)
        return status

    installed = next(iter(metadata.distributions(name="vllm")), None)
    manifest = installed and installed.read_text("fork-manifest.json")
    if not installed or not manifest:
        found = f"vllm {installed.version}" if installed else "no vllm"
        print(f"This environment has {found}, not our wheel. Install it again.", file=sys.stderr)
        return 1
    if args.verify:
        problems = _altered_files(installed)
        print("\n".join(problems) or f"Every file of vllm {installed.version} is intact.")
        return 1 if problems else 0
    print(manifest.rstrip() if args.json else _summary(json.loads(manifest)))
    return 0


def _summary(manifest: dict[str, Any]) -> str:
    lines = [f"vllm {manifest['version']}"]
    if "features" in manifest:
        lines.append(f"Features: {', '.join(manifest['features'])}")
    for name, pin in manifest["pins"].items():
        patches = manifest["series"][name]
        title = f"{name} {pin['version'] or pin['commit']}"
        lines += ["", f"{title}, with these patches:" if patches else f"{title}, unchanged"]
        lines += map(_subject, patches)
        if parked := manifest.get("parked", {}).get(name):
            lines += ["These are parked, and not in the wheel:", *map(_subject, parked)]
    return "\n".join(lines)


def _subject(patch: dict[str, Any]) -> str:
    return f"  {json.dumps(patch['subject'], ensure_ascii=False)[1:-1]}"


def _altered_files(installed: metadata.Distribution) -> list[str]:
    problems = []
    # `Distribution.files` would not do: since Python 3.12 it skips files that are missing.
    for name, recorded, _size in csv.reader((installed.read_text("RECORD") or "").splitlines()):
        if not recorded:
            continue
        algorithm, _, expected = recorded.partition("=")
        try:
            with Path(str(installed.locate_file(name))).open("rb") as file:
                digest = hashlib.file_digest(file, algorithm).digest()
        except FileNotFoundError:
            problems.append(f"missing: {name}")
            continue
        if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != expected:
            problems.append(f"changed: {name}")
    return problems


if __name__ == "__main__":
    sys.exit(main())
