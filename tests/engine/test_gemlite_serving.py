"""The real engine against Transformers: two ranks, fused layers with biases, and a LoRA adapter."""

import os
import re
import sys

import psutil
import pytest
import torch

import offline
from checkpoints import VOCABULARY, assert_logprobs, projections, write_llama, write_lora
from low_bit import reference
from pages import code_block, commands
from schemes import gptq
from server import SMOL, serve
from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import FORMATS

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemlite")
    models = {"base": write_llama(folder / "model", gptq(4, 32, True, 2), torch.bfloat16)}
    models["adapter"] = write_lora(folder / "adapter", models["base"])
    options = commands("guides/serving.md", "vllm serve MODEL")[0].split()[3:]
    options += ["--tokenizer", SMOL, "--served-model-name", "base"]
    options += ["-tp", "2", "--enable-lora", "--lora-modules", f"adapter={folder / 'adapter'}"]
    options += ["--max-num-seqs", "4", "--max-num-batched-tokens", "128"]
    options += ["--worker-extension-cls", "short_self_check.Extension"]
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_CACHE_ROOT": str(folder / "cache")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    with serve(folder, folder / "model", *options, env=env) as server:
        yield server, models, folder / "cache" / "gemlite"


@pytest.mark.parametrize(("name", "length"), [("base", 70), ("adapter", 16)])
def test_spawned_workers_agree_with_transformers(spawned, name, length):
    """With generating, these lengths reach three of the kernel's tiles."""
    server, models, _ = spawned
    with server.client as client:
        reply = client.completions.create(
            model=name,
            prompt=torch.randint(3, VOCABULARY, (length,)).tolist(),
            max_tokens=3,
            temperature=0,
            logprobs=0,
            echo=True,
            extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
        )
    reported = reply.choices[0].logprobs
    tokens = [int(token.removeprefix("token_id:")) for token in reported.tokens]
    assert len(tokens) == length + 3
    assert_logprobs(models[name], tokens, reported.token_logprobs[1:], torch.bfloat16)


def test_one_line_says_what_gemlite_took_and_tuning_ends_before_the_server_is_ready(spawned):
    server, _, cache = spawned
    expected = code_block("guides/serving.md", "gemlite took 8 of 8 layers")
    assert re.findall("gemlite took.*\n", server.log) == [expected]
    steps = (
        "Preparing gemlite's kernels (autotune fast): 100%",
        "is ready after",
        "startup complete",
    )
    places = [server.log.rindex(step) for step in steps]
    assert places == sorted(places)
    assert "failed its check" not in server.log
    modes = {result.stem.rpartition("-")[2] for result in cache.rglob("*.json")}
    assert modes == {"fast"}, "The close calls are timed, and saved for the next start."


def test_the_int4_kernel_ran_in_both_spawned_workers_and_nowhere_else(spawned, testbed):
    server = spawned[0]
    launches = re.findall(r"process (\d+) is interpreting (\S+)\.(\w+)", server.log)
    assert {kernel for _, _, kernel in launches} == {"int4_matmul"}
    workers = {int(process) for process, _, _ in launches}
    assert len(workers) == 2
    for worker in map(psutil.Process, workers):
        assert worker in psutil.Process(server.process.pid).children(recursive=True)
        assert offline.stack_address(worker.pid) != offline.stack_address(worker.ppid())


@pytest.mark.long
def test_forked_workers_quantize_as_they_load_when_the_plugins_variables_say_so(tmp_path):
    model = write_llama(tmp_path / "model", None, torch.float16)
    format = FORMATS["int8.a16"]
    for name, module in projections(model).items():
        if not name.endswith("o_proj"):
            # Each rank quantizes its own part, and the parts of down_proj are halves of rows.
            parts = module.weight.half().chunk(2, dim=name.endswith("down_proj") * 1)
            parts = [reference.dequantize(format, quantizers.quantize(p, format)) for p in parts]
            module.weight.copy_(torch.cat(parts, dim=name.endswith("down_proj") * 1))
    adapted = write_lora(tmp_path / "adapter", model)
    env = {"VLLM_GEMLITE_ONTHEFLY_QUANT": "A16W8_INT8", "VLLM_GEMLITE_SKIP_MODULES": "o_proj"}
    options = {"model": str(tmp_path / "model"), "tensor_parallel_size": 2}
    options |= {"linear_backend": "gemlite"}

    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    log, result = offline.run(tmp_path, options, tmp_path / "adapter", env)

    for expected, answer in zip((model, adapted), result["answers"], strict=True):
        assert_logprobs(expected, *answer, torch.float16)
    (worker,) = re.findall(
        r"pid=(\d+).*gemlite took 6 of 8 layers \(6 int8.a16\). Kernels: 6 gemlite. Left to vLLM: "
        r"model.layers.0.self_attn.o_proj and 1 more: skipped, so left in 16 bits.",
        log,
    )
    assert int(worker) in result["forked"]
    assert "Unknown vLLM environment variable" not in log
    if "shipped" not in log:
        assert len(list((tmp_path / "cache" / "gemlite").rglob("*.json"))) == 3 * 9
    assert not list((tmp_path / "cache").rglob("*.tmp"))
