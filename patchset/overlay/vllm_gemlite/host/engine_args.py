"""Take vLLM's engine arguments out of an application's command line."""

from collections.abc import Sequence

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser


def parse_engine_args(args: Sequence[str] | None = None) -> tuple[EngineArgs, list[str]]:
    """Return the engine's arguments in `args`, or else in `sys.argv`, and the other words.

    The other words keep their order and spelling. `--help` is one of them.
    """
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    namespace, rest = parser.parse_known_args(args)
    return EngineArgs.from_cli_args(namespace), rest
