"""Decide whether a server sends `timings`, and warn when its options rule them out."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

from vllm import envs
from vllm.logger import init_logger

if TYPE_CHECKING:
    from starlette.datastructures import State
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.common.cli_args import BaseFrontendArgs
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    Handler = OpenAIServingChat | OpenAIServingCompletion | OpenAIServingResponses

logger = init_logger(f"vllm.{__name__}")


@runtime_checkable
class _Switched(Protocol):
    """A handler or engine in which one of our patches declares the switch."""

    enable_timings: bool | None


def sends_timings(options: Handler | BaseFrontendArgs) -> bool:
    """Return whether a handler of requests, or a server with these arguments, sends them."""
    if options.enable_timings is not None:
        return options.enable_timings
    # Given vLLM's `metrics` and `timings` together, llama-swap shows a negative prompt speed.
    return not options.enable_per_request_metrics


def apply_timings_option(state: State, args: Namespace) -> None:
    """Turn `timings` on or off in each of the application's handlers, and in its engine."""
    # Not at the top: the command line's parser imports this module, and needs no handler.
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.v1.engine.async_llm import AsyncLLM

    enabled = sends_timings(_frontend_args(args))
    for name in state:
        value = state[name]
        if isinstance(value, BaseServing | AsyncLLM) and isinstance(value, _Switched):
            value.enable_timings = enabled


def warn_if_no_timings(args: Namespace) -> None:
    """Log why an HTTP server with these arguments will send none, if that is so."""
    if envs.VLLM_USE_RUST_FRONTEND:
        _warn(args, "the Rust frontend does not send them")
    elif cast("EngineArgs", args).disable_log_stats:
        _warn(args, "--disable-log-stats turns off the statistics that they come from")
    elif not sends_timings(_frontend_args(args)):
        _warn(args, "--enable-per-request-metrics turns them off, unless --enable-timings is given")


def warn_no_timings_over_grpc(args: Namespace) -> None:
    """Log that a gRPC server sends none."""
    _warn(args, "the gRPC frontend does not send them")


def _warn(args: Namespace, cause: str) -> None:
    if _frontend_args(args).enable_timings is not False:
        logger.warning(
            "Replies will have no `timings`: %s. --no-enable-timings silences this.", cause
        )


def _frontend_args(args: Namespace) -> BaseFrontendArgs:
    """Return the arguments typed as the dataclass that defines them, so that mypy checks names."""
    # A program written for stock vLLM may fill the namespace with only what its model needs.
    defaults = {"enable_timings": None, "enable_per_request_metrics": False}
    return cast("BaseFrontendArgs", Namespace(**defaults | vars(args)))
