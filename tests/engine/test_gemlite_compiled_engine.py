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
def folder(tmp_path_factory):
    """All three starts have one path to the model, and one cache."""
    return tmp_path_factory.mktemp("compiled")


def start(folder, bits):
    shutil.rmtree(folder / "model", ignore_errors=True)
    twin = write_llama(folder / "model", hqq(bits, 32), torch.bfloat16)
    env = {"TORCHDYNAMO_DISABLE": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env["ATEN_CPU_CAPABILITY"] = "default"  # Inductor's vector code takes far longer to compile.
    log, result = offline.run(folder, OPTIONS | {"model": str(folder / "model")}, env=env)
    assert_logprobs(twin, *result["answers"][0], torch.bfloat16)
    assert f"Kernels: 8 {'int4' if bits == 4 else 'gemlite'}." in log
    assert "failed its check" not in log
    assert bool(result["counts"]["num_cudagraph_captured"]) == (DEVICE == "cuda")
    return result


@pytest.fixture(scope="module")
def cold(folder):
    return start(folder, 4)


def test_a_cold_start_compiles_the_model(cold):
    assert cold["counts"]["num_graphs_seen"] == 1


def test_a_second_start_takes_it_from_the_cache_and_gives_the_same_bits(folder, cold):
    cached = start(folder, 4)
    assert cached["counts"]["num_graphs_seen"] == 0
    assert cached["counts"]["num_aot_artifacts_loaded"] == 1
    assert cached["answers"] == cold["answers"]


def test_an_hqq_folder_that_is_saved_again_with_other_bits_is_compiled_again(folder, cold):
    assert start(folder, 2)["counts"]["num_graphs_seen"] == 1
