"""Whether a server sends `timings`."""

from argparse import Namespace
from typing import Any

from vllm import envs
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

_HANDLERS = (
    "openai_serving_chat",
    "openai_serving_completion",
    "openai_serving_responses",
    "anthropic_serving_messages",
)


def is_on(options: object) -> bool:
    """For parsed arguments, or a handler of requests."""
    if isinstance(choice := getattr(options, "enable_timings", None), bool):
        return choice
    # Given vLLM's `metrics` and `timings` together, llama-swap shows a negative prompt speed.
    return not getattr(options, "enable_per_request_metrics", False)


def switch_timings(state: Any, args: Namespace) -> None:
    for name in _HANDLERS:
        if (handler := getattr(state, name)) is not None:
            handler.enable_timings = is_on(args)


def warn_without_timings(args: Namespace) -> None:
    """Runs once, before any frontend process is started."""
    if getattr(args, "enable_timings", None) is False or getattr(args, "headless", False):
        return
    if envs.VLLM_USE_RUST_FRONTEND:
        cause = "the Rust frontend does not send them"
    elif getattr(args, "grpc", False):
        cause = "the gRPC frontend does not send them"
    elif getattr(args, "disable_log_stats", False):
        cause = "--disable-log-stats turns off the statistics that they come from"
    elif not is_on(args):
        cause = "--enable-per-request-metrics turns them off, unless --enable-timings is given"
    else:
        return
    logger.warning("Replies will have no `timings`: %s. --no-enable-timings silences this.", cause)
