"""The engine as users start it: one rank, with vLLM's torch.compile pipeline and its cache.

On a GPU, CUDA graphs are captured and replayed as well.
"""

import shutil

import pytest
import torch

import offline
from checkpoints import assert_logprobs, write_llama
from low_bit import DEVICE
from schemes import hqq

# vLLM runs `LlamaForCausalLM` through Transformers, for which it has no ahead-of-time cache.
OPTIONS = {"hf_overrides": {"architectures": ["MistralForCausalLM"]}, "gemlite_autotune": "off"}
if DEVICE == "cpu":
    OPTIONS["compilation_config"] = {"mode": 3, "backend": "inductor"}


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """One folder and one cache: 4 bits, the same again, and then saved anew with 2 bits."""
    folder, found = tmp_path_factory.mktemp("compiled"), {}
    env = {"TORCHDYNAMO_DISABLE": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    for name, bits in ("cold", 4), ("cached", 4), ("other bits", 2):
        shutil.rmtree(folder / "model", ignore_errors=True)
        twin = write_llama(folder / "model", hqq(bits, 32), torch.bfloat16)
        log, result = offline.run(folder, OPTIONS | {"model": str(folder / "model")}, env=env)
        found[name] = twin, log, result
    return found


@pytest.mark.parametrize("name", ["cold", "cached", "other bits"])
def test_the_compiled_engine_agrees_with_transformers(starts, name):
    twin, log, result = starts[name]
    assert_logprobs(twin, *result["answers"][0], torch.bfloat16)
    assert f"Kernels: 8 {'gemlite' if name == 'other bits' else 'int4'}." in log
    assert "failed its check" not in log


def test_a_second_start_compiles_nothing_and_other_bits_compile_anew(starts):
    compiled = {name: result["counts"]["num_graphs_seen"] for name, (*_, result) in starts.items()}
    assert compiled == {"cold": 1, "cached": 0, "other bits": 1}
    assert starts["cached"][2]["counts"]["num_aot_artifacts_loaded"] == 1
    assert starts["cached"][2]["answers"] == starts["cold"][2]["answers"]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_cuda_graphs_were_captured(starts):
    assert all(result["counts"]["num_cudagraph_captured"] for *_, result in starts.values())
