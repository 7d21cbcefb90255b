"""The flags that turn `timings` on and off, and the warning when something rules them out."""

import argparse
import asyncio
import logging.handlers
import sys
from unittest import mock

import pytest
from starlette.datastructures import State
from vllm.entrypoints.cli import serve
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.generate.api_router import init_generate_state
from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.launchers.api_server import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_gemlite.timings.options import sends_timings

HANDLERS = [
    "openai_serving_chat",
    "openai_serving_completion",
    "openai_serving_responses",
    "anthropic_serving_messages",
]


class ReachedTheSocket(Exception):
    pass


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


def handlers_send_timings(args):
    """Ask each of the handlers that vLLM itself makes, around a stand-in for the engine."""
    names = "openai_serving_models", "online_renderer", "tool_server"
    state, engine = State({name: mock.MagicMock() for name in names}), mock.MagicMock()
    engine.model_config.max_model_len = 128
    engine.model_config.get_diff_sampling_param.return_value = {}
    asyncio.run(init_generate_state(engine, state, args, None, ("generate",), {}))
    return {name: sends_timings(state[name]) for name in HANDLERS}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", True),
        ("--no-enable-timings", False),
        ("--enable-per-request-metrics", False),
        ("--enable-per-request-metrics --enable-timings", True),
    ],
)
def test_the_flags_reach_every_handler(parser, line, expected):
    args = parser.parse_args(line.split())
    assert handlers_send_timings(args) == dict.fromkeys(HANDLERS, expected)


def test_arguments_that_were_made_for_stock_vllm_get_the_default(parser):
    args = parser.parse_args([])
    del args.enable_timings
    assert handlers_send_timings(args) == dict.fromkeys(HANDLERS, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", None),
        ("--no-enable-timings", None),
        ("--enable-per-request-metrics", "unless --enable-timings"),
        ("--enable-per-request-metrics --enable-timings", None),
        ("--disable-log-stats", "--disable-log-stats turns off"),
        ("--disable-log-stats --api-server-count 2", "--disable-log-stats turns off"),
        ("--disable-log-stats --no-enable-timings", None),
        ("--disable-log-stats --headless", None),
        ("--grpc", "gRPC frontend"),
        ("--grpc --no-enable-timings", None),
        ("--disable-log-stats --port 1234", "Rust frontend"),
    ],
)
def test_what_rules_them_out_gets_one_warning(parser, monkeypatch, line, cause):
    """The real `vllm serve`, up to where it would open a socket or start an engine."""
    stop = mock.Mock(side_effect=ReachedTheSocket)
    monkeypatch.setattr(launcher, "create_server_socket", stop)
    monkeypatch.setattr(serve, "run_headless", stop)
    monkeypatch.setattr(serve, "setup_multiprocess_prometheus", mock.Mock())
    monkeypatch.setattr(entry, "decorate_logs", mock.Mock())
    monkeypatch.setattr("signal.signal", mock.Mock())
    grpc_server = argparse.Namespace(serve_grpc=stop)
    monkeypatch.setitem(sys.modules, "vllm.entrypoints.launchers.grpc_server", grpc_server)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", str(int(cause == "Rust frontend")))
    log = logging.handlers.BufferingHandler(capacity=1000)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [log])

    args, command = parser.parse_args(line.split()), serve.ServeSubcommand()
    command.validate(args)
    with pytest.raises(ReachedTheSocket):
        command.cmd(args)

    messages = [record.getMessage() for record in log.buffer]
    warnings = [message for message in messages if "no `timings`" in message]
    if cause is None:
        assert warnings == []
    else:
        (warning,) = warnings
        assert cause in warning
