"""The commands of `python -m vllm_gemlite`, which a wheel built without gemlite lacks."""

import argparse
import functools

from vllm_gemlite.export import options


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add the commands. Each sets `command` to its name, and `run` to what runs it."""
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    quantize = commands.add_parser(
        "quantize",
        help="write a 16-bit model as a quantized checkpoint",
        description="Quantize a 16-bit model once. `vllm serve DIR` then needs no flag.",
    )
    options.add_arguments(quantize)
    quantize.set_defaults(run=functools.partial(_quantize, quantize))
    bench = commands.add_parser(
        "bench",
        help="find the fastest linear backend for a model on this GPU",
        description="Check and time each linear backend on a model's layers, with random weights.",
    )
    bench.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or a Hub name (default: Llama-8B)"
    )
    # SUPPRESS keeps a --json that comes before `bench`.
    bench.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    bench.add_argument("--trust-remote-code", action="store_true", help="as for `vllm serve`")
    bench.set_defaults(run=_bench)


def _quantize(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from vllm_gemlite.export.command import quantize

    return quantize(options.parsed(parser, args))


def _bench(args: argparse.Namespace) -> int:
    from vllm_gemlite.bench import command

    return command.bench(args.model, args.json, args.trust_remote_code)
