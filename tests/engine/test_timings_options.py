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
from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.launchers.api_server import app_state, entry
from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing
from vllm.utils.argparse_utils import FlexibleArgumentParser

from server import SMOL

HANDLERS = [
    "openai_serving_chat",
    "openai_serving_completion",
    "openai_serving_responses",
    "anthropic_serving_messages",
    "openai_serving_chat_batch",
    "serving_tokens",
    "serving_generative_scoring",
    "openai_serving_transcription",
    "openai_serving_translation",
]


class ReachedTheSocket(Exception):
    pass


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


def handlers_send_timings(args):
    """Ask each of the handlers that vLLM itself makes, around a stand-in for the engine."""
    state, engine = State(), mock.MagicMock()
    engine.model_config.max_model_len = 128
    engine.model_config.get_diff_sampling_param.return_value = {}
    engine.vllm_config.lora_config = None
    unused = dict.fromkeys(
        ["OnlineRenderer", "OnlineDerenderer", "ServingTokenization"], mock.DEFAULT
    )
    whisper = mock.MagicMock(supports_segment_timestamp=False)
    with (
        mock.patch.multiple(app_state, **unused),
        mock.patch.object(SpeechToTextBaseServing, "model_cls", whisper),
    ):
        asyncio.run(app_state.init_app_state(engine, state, args, ("generate", "transcription")))
    return {name: state[name].enable_timings for name in HANDLERS}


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
        (f"{SMOL} --disable-log-stats --port 1234", "Rust frontend"),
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
