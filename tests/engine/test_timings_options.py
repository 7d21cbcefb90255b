"""The flags that turn `timings` on and off, and the warning when something rules them out."""

import logging
from types import SimpleNamespace

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_gemlite.timings import switch


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


@pytest.mark.parametrize(
    ("line", "is_on", "warning"),
    [
        ("", True, None),
        ("--no-enable-timings", False, None),
        ("--enable-per-request-metrics", False, "unless --enable-timings"),
        ("--enable-per-request-metrics --enable-timings", True, None),
        ("--disable-log-stats", True, "--disable-log-stats turns off"),
        ("--disable-log-stats --no-enable-timings", False, None),
        ("--grpc", True, "gRPC frontend"),
        ("--disable-log-stats --port 1234", True, "Rust frontend"),
    ],
)
def test_what_rules_them_out_gets_one_warning(parser, monkeypatch, caplog, line, is_on, warning):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", str(int(warning == "Rust frontend")))
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    args = parser.parse_args(line.split())
    validate_parsed_serve_args(args)
    warnings = [message for message in caplog.messages if "timings" in message]
    assert [warning in message for message in warnings] == [True] * bool(warning)

    handlers = {name: SimpleNamespace() for name in switch._HANDLERS}
    switch.switch_timings(SimpleNamespace(**handlers), args)
    assert {switch.is_on(handler) for handler in handlers.values()} == {is_on}
