"""The commands that the README and the guides give for low-bit models, on tiny models.

By default, their arguments go through the real parsers and loaders in this process. The long tests
run each command as a program.
"""

import json
import os
import shlex
import signal
import subprocess

import pytest
import requests
import torch
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

import tiny_models
from checkpoints import write_llama
from loading import gemlite_layers, loaded, multiplies_right
from pages import README, code_block, commands
from schemes import gptq
from server import free_port, started
from vllm_gemlite import __main__
from vllm_gemlite.calibration import loss, sequential, texts
from vllm_gemlite.export import platform
from vllm_gemlite.layers.decisions import kernel_of

SERVING, QUANTIZING = "guides/serving.md", "guides/quantizing.md"


def distinct(start, *pages):
    return list(dict.fromkeys(command for page in pages for command in commands(page, start)))


SERVE = distinct("vllm serve MODEL", README, SERVING, QUANTIZING)
QUANTIZE = distinct("python -m vllm_gemlite quantize", README, QUANTIZING)
BENCH = distinct("python -m vllm_gemlite bench", README, SERVING)
(SERVE_RESULT,) = commands(QUANTIZING, "vllm serve DIR")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    model = tiny_models.write(folder / "16-bit", "qwen3", num_hidden_layers=2)
    write_llama(folder / "4-bit", gptq(4, 32, True, 2), torch.bfloat16)
    tiny_models.register([type(model).__name__, "LlamaForCausalLM"])
    for model_folder in folder.iterdir():
        tiny_models.make_lifelike(model_folder)
    return folder


@pytest.fixture
def words_of(models, tmp_path):
    def words_of(command):
        model = models / ("4-bit" if "--linear-backend" in command else "16-bit")
        folders = {"MODEL": model, "DIR": tmp_path / "out"}
        return [str(folders.get(word, word)) for word in shlex.split(command)]

    return words_of


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


def load_formats(parser, words):
    """Load the model as that `vllm serve` would, and return the format of each low-bit layer."""
    _, _, model, *flags = words
    defaults, given = vars(parser.parse_args([])), vars(parser.parse_args(flags))
    options = {name: value for name, value in given.items() if value != defaults[name]}
    with loaded(model, **options) as network:
        layers = gemlite_layers(network)
        assert multiplies_right(layers["model.layers.1.self_attn.o_proj"])
        return {name: kernel_of(layer).format.name for name, layer in layers.items()}


@pytest.mark.parametrize("command", SERVE)
def test_the_flags_give_low_bit_layers(command, words_of, parser):
    formats = load_formats(parser, words_of(command))
    if "--quantization-config" in command:
        assert not [name for name in formats if ".0.mlp." in name]
        assert formats.pop("lm_head") == formats.pop("model.layers.1.mlp.down_proj") == "int8.a16"
        assert list(formats.values()) == ["uint4.a16"] * 5
    else:
        assert list(formats.values()) == ["uint4.a16"] * 8


@pytest.mark.parametrize("command", QUANTIZE)
def test_quantize_writes_what_loads_with_no_flag(
    command, words_of, parser, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sequential, "ROWS", 2)
    monkeypatch.setattr(loss, "ROWS", 1)
    # The command sets up a process of its own.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(platform, "install", lambda: None)
    monkeypatch.setattr("sys.argv", words_of(command)[2:])
    assert __main__.main() == 0
    report = capsys.readouterr().out
    if "--dry-run" in command:
        assert "A16W4_INT4_HQQ" in report
        assert not os.listdir(tmp_path)
    else:
        assert "Read by: this wheel, stock vLLM, Transformers 5." in report
        assert list(load_formats(parser, words_of(SERVE_RESULT)).values()) == ["uint4.a16"] * 8


def test_the_calibration_files_lines_are_read(tmp_path):
    (tmp_path / "own.jsonl").write_text(code_block(QUANTIZING, '{"text"'))
    document, chat = texts.read(tmp_path / "own.jsonl")
    assert document.startswith("A document")
    assert "An answer." in json.dumps(chat)


def assert_serves(folder, words):
    port = free_port()
    small = ["--max-num-seqs", "4", "--max-num-batched-tokens", "256"]
    small += ["--worker-extension-cls", "short_self_check.Extension"]
    command = [*words, "--host", "127.0.0.1", "--port", str(port), *small]
    with started(folder, command, words[2], port, {"VLLM_CACHE_ROOT": str(folder)}) as server:
        body = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
        reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=300)
        assert reply.json()["timings"]["predicted_n"] == 2
        assert " int4" in server.log.partition("gemlite took")[2].partition("\n")[0]


@pytest.mark.long
@pytest.mark.parametrize("command", SERVE)
def test_the_server_answers(command, words_of, tmp_path):
    assert_serves(tmp_path, words_of(command))


@pytest.mark.long
@pytest.mark.parametrize("command", QUANTIZE)
def test_quantize_runs_and_its_result_is_served(command, words_of, tmp_path):
    subprocess.run(words_of(command), check=True)
    if "--out" in command:
        assert_serves(tmp_path, words_of(SERVE_RESULT))


@pytest.mark.long
@pytest.mark.parametrize("command", BENCH)
def test_bench_gives_a_verdict_or_asks_for_a_gpu(command, words_of):
    done = subprocess.run(words_of(command), capture_output=True, text=True)
    if torch.cuda.is_available():
        assert done.stdout.splitlines()[-1].startswith("Use --linear-backend "), done.stderr
    else:
        assert done.returncode == 2
        assert "no NVIDIA GPU" in done.stderr
