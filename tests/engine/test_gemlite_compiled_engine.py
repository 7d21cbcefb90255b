"""The engine as users start it: one rank, with vLLM's torch.compile pipeline and its cache.

On a GPU, CUDA graphs are captured and replayed as well. On a CPU, most of a start goes on
compiling C++, so outside the long tests Inductor calls torch's own operations instead.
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
OPTIONS["worker_extension_cls"] = "short_self_check.Extension"


def start(folder, bits, generates_code=True):
    """Starts in one folder have one path to the model, and one cache."""
    shutil.rmtree(folder / "model", ignore_errors=True)
    twin = write_llama(folder / "model", hqq(bits, 32), torch.bfloat16)
    options = OPTIONS | {"model": str(folder / "model")}
    env = {"TORCHDYNAMO_DISABLE": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if DEVICE == "cpu":
        options["compilation_config"] = {
            "mode": 3,
            "backend": "inductor",
            "inductor_compile_config": {"fallback_by_default": not generates_code},
        }
        env["ATEN_CPU_CAPABILITY"] = "default"  # Vector code takes far longer to compile.
        env["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Or Inductor compiles programs to probe for it.
        if not generates_code:
            # In a cold start the first graph is the model. The others are the CPU's sampler.
            env["TORCH_COMPILE_OVERRIDE_BACKENDS"] = ">0:eager"
    log, result = offline.run(folder, options, env=env)
    assert_logprobs(twin, *result["answers"][0], torch.bfloat16)
    assert f"Kernels: 8 {'int4' if bits == 4 else 'gemlite'}." in log
    assert "failed its check" not in log
    assert bool(result["counts"]["num_cudagraph_captured"]) == (DEVICE == "cuda")
    return result


def test_a_cold_start_compiles_the_model(tmp_path):
    assert start(tmp_path, 4, generates_code=False)["counts"]["num_graphs_seen"] == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(scope="module")
def cold(folder):
    return start(folder, 4)


@pytest.mark.long
def test_a_second_start_takes_it_from_the_cache_and_gives_the_same_bits(folder, cold):
    assert cold["counts"]["num_graphs_seen"] == 1
    cached = start(folder, 4)
    assert cached["counts"]["num_graphs_seen"] == 0
    assert cached["counts"]["num_aot_artifacts_loaded"] == 1
    assert cached["answers"] == cold["answers"]


@pytest.mark.long
def test_an_hqq_folder_that_is_saved_again_with_other_bits_is_compiled_again(folder, cold):
    assert start(folder, 2)["counts"]["num_graphs_seen"] == 1
