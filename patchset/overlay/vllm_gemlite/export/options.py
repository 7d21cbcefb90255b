"""The command's options. This imports neither torch nor vLLM, so that `--help` is instant."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from vllm_gemlite.methods import names


class Options(NamedTuple):
    model: str
    preset: str
    """In lower case, perhaps with `:GROUP`."""
    out: Path
    quantization_config: dict[str, Any] = {}  # noqa: RUF012
    dtype: str = "auto"
    device: str | None = None
    shard_size: float = 2000
    revision: str | None = None
    trust_remote_code: bool = False
    dry_run: bool = False
    """If set, `out` is not used."""
    calibration: Path | None = None
    measure: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub name")
    add("--out", type=Path, metavar="DIR", help="a folder that does not exist yet")
    add("--preset", type=_preset, default=names.INT4, help="see below (default: A16W4_INT4)")
    add("--calibration", type=Path, metavar="FILE", help="your own text, plain or .jsonl")
    add("--no-measure", dest="measure", action="store_false", help="do not measure the loss")
    add("--dry-run", action="store_true", help="write nothing, and list each preset's size")
    as_serve = "as for `vllm serve`"
    add("--quantization-config", type=_object, default={}, metavar="JSON", help=as_serve)
    add("--dtype", choices=["auto", "float16", "bfloat16"], default="auto", help=as_serve)
    add("--device", help="where to compute, such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--shard-size", type=float, default=2000, metavar="MB", help="(default: %(default)s)")
    add("--revision", help=as_serve)
    add("--trust-remote-code", action="store_true", help=as_serve)
    rows = [f"  {name.upper():24}{preset.description}" for name, preset in names.PRESETS.items()]
    parser.epilog = "\n".join(["presets, the best of each size first:", *rows])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def parsed(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Options:
    if args.out is None and not args.dry_run:
        parser.error("the following arguments are required: --out")
    return Options(*(vars(args)[name] for name in Options._fields))


def _preset(text: str) -> str:
    try:
        names.Setting.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text.lower()


def _object(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")
    return document
