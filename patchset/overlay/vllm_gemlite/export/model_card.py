"""The new folder's README.md: what was done, above what the original's says."""

import importlib.metadata
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from vllm_gemlite.export import report
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.report import Report

_OF_THE_ORIGINAL = ("base_model", "base_model_relation", "model-index", "new_version")


def write(folder: Path, original: Path, options: Options, result: Report) -> None:
    """`folder` has the original's card, if there is one. No local path is written."""
    path = folder / "README.md"
    metadata, text = _read(path)
    metadata = {key: value for key, value in metadata.items() if key not in _OF_THE_ORIGINAL}
    name = original.resolve().name
    origin = f"`{name}`"
    if not Path(options.model).is_dir():
        name, origin = options.model, f"`{options.model}` at revision `{original.name}`"
        metadata |= {"base_model": options.model, "base_model_relation": "quantized"}
    lines = [f"# {name}, quantized", ""]
    lines += [
        f"Quantized from {origin} with the preset `{options.preset.upper()}` of vllm-gemlite "
        f"(`vllm {importlib.metadata.version('vllm')}`).",
        "",
        *(f"- {line}" for line in report.facts(result)),
    ]
    if text.strip():
        lines += ["", "What follows is the original's card. Its figures are the original's."]
        lines += ["", "---", "", text.strip()]
    if metadata:
        block = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
        lines.insert(0, f"---\n{block}---\n")
    path.write_text("\n".join(lines) + "\n", "utf-8", "surrogateescape")


def _read(path: Path) -> tuple[dict[str, Any], str]:
    """The card's metadata and its text. A block that is no mapping stays part of the text."""
    if not path.exists():
        return {}, ""
    text = path.read_text("utf-8-sig", "surrogateescape")
    block = REGEX_YAML_BLOCK.search(text)
    try:
        metadata = block and yaml.safe_load(block.group(2))
    except yaml.YAMLError:
        metadata = None
    if block is None or not isinstance(metadata, dict):
        return {}, text
    return metadata, text[block.end() :]
