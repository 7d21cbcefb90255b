"""A pytest plugin with the two engines that several files share, since a start takes long."""

import logging
import os
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from pages import code_block, llama_swap_models
from server import PLACES, SMOL, UNIPROC, free_port, started

# A GPU has room for one engine at a time.
SCOPE = "session" if "CPU_TESTBED_KERNELS" in os.environ else "module"


@pytest.fixture(scope=SCOPE)
def smol_server(tmp_path_factory):
    """llama-swap's first command, with LMQL's flag, tools, and few enough places to fill."""
    port = free_port()
    command = shlex.split(llama_swap_models(port)["smol"]["cmd"])
    _, _, lmql_name, *lmql_options = code_block("guides/clients.md", "vllm serve").split()
    command.insert(command.index("--served-model-name") + 2, lmql_name)
    command += [*lmql_options, "--dtype", "float32"]
    command += ["--max-num-seqs", str(PLACES), "--enable-scale-out"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    command += ["--tool-strict-level", "parameter"]
    command += ["--structured-outputs-config.backend", "xgrammar"]
    command += ["--structured-outputs-config.disable_any_whitespace", "true"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with started(tmp_path_factory.mktemp("smol"), command, "smol", port, env) as server:
        yield server


@pytest.fixture(scope=SCOPE)
def application(tmp_path_factory):
    """The variables of the manual's example, run in a host that has a log of its own."""
    log = tmp_path_factory.mktemp("host") / "host.log"
    handler = logging.FileHandler(log, mode="w")
    handler.name = "host"
    logging.getLogger("host").addHandler(handler)

    line = ["app", "--model", SMOL, "--prompt", "1, 2, 3, 4,", "--max_model_len", "4096"]
    line += ["--dtype=float32", "--tokenizer", SMOL, "--distributed-executor-backend", UNIPROC]
    line += ["--logprobs_mode", "processed_logprobs", "--max-logprobs", "-1"]  # For LMQL.
    start, keyword, rest = code_block("guides/in-process.md", "import argparse").partition(
        "\nwith "
    )
    names = {"host_log": log}
    with mock.patch("sys.argv", line):
        exec(start, names)
    names["first_stream"] = _stream_while_generating(names["llm"])
    exec(keyword + rest, names)
    yield SimpleNamespace(**names)
    names["llm"].llm_engine.engine_core.shutdown(timeout=0)
    handler.close()


def _stream_while_generating(llm):
    """Open an engine's very first stream while another thread's `generate()` is in a step."""
    from vllm import SamplingParams

    core = llm.llm_engine.engine_core
    get_output, add_request = core.get_output, core.add_request
    paused, resumed, intruded = threading.Event(), threading.Event(), threading.Event()

    def pause_the_first_step():
        if not paused.is_set():
            paused.set()
            intruded.wait(2)
            resumed.set()
        return get_output()

    def notice_an_intruder(request):
        if paused.is_set() and not resumed.is_set():
            intruded.set()
        add_request(request)

    params = SamplingParams(temperature=0, max_tokens=2)
    hooks = {"get_output": pause_the_first_step, "add_request": notice_an_intruder}
    with mock.patch.multiple(core, **hooks), ThreadPoolExecutor(1) as pool:
        generating = pool.submit(llm.generate, "1, 2, 3, 4,", params, use_tqdm=False)
        assert paused.wait(300)
        stream = llm.stream("The capital of France is", params)
        generated = generating.result(300)
        return SimpleNamespace(
            shared_a_step=intruded.is_set(), generated=generated, streamed=list(stream)
        )
