"""Experts under the int4 preset, on the real engine, against the dequantized weights."""

import pytest
import torch

import engines
import tiny_models
from checkpoints import assert_logprobs
from vllm_gemlite.quantize import pipeline
from vllm_gemlite.quantize.options import Options

INT4 = {"quantization": "A16W4_INT4_HQQ"}
TWO_RANKS = {"tensor_parallel_size": 2}
CASES = {
    "mixtral": ("mixtral", {}),
    "qwen3": ("qwen3_moe", {}),
    "deepseek": ("deepseek_v3", {}),
    "gpt-oss": ("gpt_oss", {}),
    "shared experts on two ranks": ("qwen2_moe", TWO_RANKS),
    "gpt-oss on two ranks": ("gpt_oss", TWO_RANKS),
    "expert parallelism": ("gpt_oss", TWO_RANKS | {"enable_expert_parallel": True}),
}
MIXED = {"*.o_proj": "A16W8_INT8", "*.gate_up_proj": "A16W4_INT4_HQQ:32", "lm_head": "A16W8_INT8"}
MIXED |= {"*.qkv_proj": "NVFP4_WEIGHTONLY", "*.down_proj": "MXFP4_WEIGHTONLY"}
RELOADED = ["qwen3", "gpt-oss"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, twins, cases = tmp_path_factory.mktemp("experts"), {}, {}
    for kind in {kind for kind, _ in CASES.values()}:
        for seed in 0, 1:
            model = tiny_models.write(folder / f"{kind}-{seed}", kind, torch.float16, seed=seed)
            tiny_models.register([type(model).__name__])
            twins[kind, seed] = tiny_models.dequantize(model, left=["_a_proj", "kv_b_proj"])
    ranks = torch.cuda.device_count() or 2
    for name, (kind, options) in CASES.items():
        if options.get("tensor_parallel_size", 1) <= ranks:
            cases[name] = INT4 | options | {"model": folder / f"{kind}-0"}
    for name in RELOADED:
        cases[name]["reload"] = [folder / f"{CASES[name][0]}-1"]
    # Transformers' DeepSeek differs from vLLM's even in 16 bits.
    twins["deepseek_v3", 0].half().save_pretrained(folder / "dequantized")
    cases["deepseek dequantized"] = {"model": folder / "dequantized"}
    for name, kind, options in ("saved", "mixtral", {}), ("mixed", "qwen2_moe", {"targets": MIXED}):
        pipeline.run(Options(str(folder / f"{kind}-0"), "a16w4_int4_hqq", folder / name, options))
        cases[name] = {"model": folder / name}
    if ranks > 1:
        cases["mixed on two ranks"] = cases["mixed"] | TWO_RANKS
    return engines.run(folder, cases), twins


@pytest.mark.parametrize("name", [name for name in CASES if name != "deepseek"])
def test_the_logprobs_are_those_of_the_dequantized_weights(served, name):
    outcomes, twins = served
    if name not in outcomes:
        pytest.skip("needs two GPUs")
    assert_logprobs(twins[CASES[name][0], 0], *engines.answers(outcomes[name])[0], torch.float16)
    assert "1 uint4.a16 experts" in outcomes[name].log


def test_deepseek_agrees_with_vllm_on_the_dequantized_weights(served):
    (ours,), (theirs,) = (engines.answers(served[0][f"deepseek{x}"]) for x in ("", " dequantized"))
    assert "1 uint4.a16 experts" in served[0]["deepseek"].log
    assert torch.tensor(theirs[1]).std() > 1
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=0.03)


@pytest.mark.parametrize("name", RELOADED)
def test_a_reload_quantizes_the_new_experts(served, name):
    outcomes, twins = served
    assert len(outcomes[name].answers) == 2, outcomes[name].log[-8000:]
    assert_logprobs(twins[CASES[name][0], 1], *outcomes[name].answers[1], torch.float16)


def test_a_checkpoint_from_quantize_needs_no_flag_and_gives_the_same_logprobs(served):
    assert engines.answers(served[0]["saved"]) == served[0]["mixtral"].answers


def test_two_ranks_can_share_such_a_checkpoint(served):
    if "mixed on two ranks" not in served[0]:
        pytest.skip("needs two GPUs")
    (one,), (two,) = (engines.answers(served[0][name]) for name in ("mixed", "mixed on two ranks"))
    assert torch.tensor(one[1]).std() > 1
    assert two[1] == pytest.approx(one[1], abs=0.02)
    assert "2 int8.a16" in served[0]["mixed"].log


def test_the_start_up_line_gives_the_bytes_and_warns_if_most_are_left(served):
    mixtral, deepseek = served[0]["mixtral"].log, served[0]["deepseek"].log
    assert "Weights: 0.60 MiB in 16 bits, 0.25 MiB now." in mixtral
    assert "Most of the model" not in mixtral
    assert "Most of the model is not quantized: 63% of its weights" in deepseek
