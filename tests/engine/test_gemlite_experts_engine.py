"""Experts under the int4 preset, on the real engine, against the dequantized weights."""

import pytest
import torch
import transformers

import engines
import tiny_models
from checkpoints import assert_logprobs
from matrix import long, sample, selected
from vllm_gemlite.export import pipeline
from vllm_gemlite.export.options import Options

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
SAVED = {"saved": ("mixtral", {}), "mixed": ("qwen2_moe", {"targets": MIXED})}
COMPARED_WITH = {
    "deepseek": "deepseek dequantized",
    "saved": "mixtral",
    "mixed on two ranks": "mixed",
    "searched on two ranks": "searched",
}


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """The engines that the selected tests name, and the dequantized twins of their models."""
    folder, twins, cases = tmp_path_factory.mktemp("experts"), {}, {}

    def model(kind, seed=0):
        if (kind, seed) not in twins:
            written = tiny_models.write(folder / f"{kind}-{seed}", kind, torch.float16, seed=seed)
            tiny_models.register([type(written).__name__])
            twins[kind, seed] = tiny_models.dequantize(written, left=["_a_proj", "kv_b_proj"])
        return folder / f"{kind}-{seed}"

    names = selected(request, "name")
    names |= {COMPARED_WITH[name] for name in names & COMPARED_WITH.keys()}
    for name in names & CASES.keys():
        kind, options = CASES[name]
        cases[name] = INT4 | options | {"model": model(kind)}
        if name in RELOADED:
            cases[name]["reload"] = [model(kind, 1)]
    for name in names & SAVED.keys():
        kind, options = SAVED[name]
        pipeline.run(Options(str(model(kind)), "a16w4_int4_hqq", folder / name, options))
        cases[name] = {"model": folder / name}
    if "deepseek" in names:
        # Transformers' DeepSeek differs from vLLM's even in 16 bits.
        twins["deepseek_v3", 0].half().save_pretrained(folder / "dequantized")
        cases["deepseek dequantized"] = {"model": folder / "dequantized"}
    if "mixed on two ranks" in names:
        cases["mixed on two ranks"] = cases["mixed"] | TWO_RANKS
    for name in names & {"default", "default on two ranks", "searched", "searched on two ranks"}:
        original = folder / f"{name} original"
        kind = "qwen3" if "searched" in name else "mixtral"
        tiny_models.register([type(tiny_models.write(original, kind, torch.float16)).__name__])
        tiny_models.make_lifelike(original)
        cases[name] = {"model": original, "quantization": "A16W4_INT4"}
        if "default" in name:
            pipeline.run(Options(str(original), "a16w4_int4", folder / name))
            cases[name] = {"model": folder / name}
            twins[name] = transformers.AutoModelForCausalLM.from_pretrained(
                folder / name,
                dtype=torch.float32,
                quantization_config=transformers.CompressedTensorsConfig(run_compressed=False),
            )
        if "two ranks" in name:
            cases[name] |= TWO_RANKS
    if torch.cuda.device_count() == 1:
        cases = {name: case for name, case in cases.items() if "tensor_parallel_size" not in case}
    return engines.run(folder, dict(sorted(cases.items()))) if cases else {}, twins


@pytest.mark.parametrize("name", sample([name for name in CASES if name != "deepseek"], "gpt-oss"))
def test_the_logprobs_are_those_of_the_dequantized_weights(served, name):
    outcomes, twins = served
    if name not in outcomes:
        pytest.skip("needs two GPUs")
    assert_logprobs(twins[CASES[name][0], 0], *engines.answers(outcomes[name])[0], torch.float16)
    assert "1 uint4.a16 experts" in outcomes[name].log


@pytest.mark.parametrize("name", [long("deepseek")])
def test_deepseek_agrees_with_vllm_on_the_dequantized_weights(served, name):
    outcomes, _ = served
    (ours,), (theirs,) = (engines.answers(outcomes[key]) for key in (name, COMPARED_WITH[name]))
    assert "1 uint4.a16 experts" in outcomes[name].log
    assert "Most of the model is not quantized: 63% of its weights" in outcomes[name].log
    assert torch.tensor(theirs[1]).std() > 1
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=0.03)


@pytest.mark.parametrize("name", sample(RELOADED, "gpt-oss"))
def test_a_reload_quantizes_the_new_experts(served, name):
    outcomes, twins = served
    assert len(outcomes[name].answers) == 2, outcomes[name].log[-8000:]
    assert_logprobs(twins[CASES[name][0], 1], *outcomes[name].answers[1], torch.float16)


@pytest.mark.parametrize("name", [long("saved")])
def test_a_checkpoint_from_quantize_gives_the_presets_own_logprobs(served, name):
    outcomes, _ = served
    assert engines.answers(outcomes[name]) == outcomes[COMPARED_WITH[name]].answers


@pytest.mark.parametrize("name", ["default", long("default on two ranks")])
def test_the_default_checkpoint_gives_the_logprobs_that_transformers_gets_from_it(served, name):
    outcomes, twins = served
    if name not in outcomes:
        pytest.skip("needs two GPUs")
    assert_logprobs(twins[name], *engines.answers(outcomes[name])[0], torch.float16)
    assert "1 uint4.a16 experts). Kernels: 2 int4" in outcomes[name].log


@pytest.mark.parametrize("name", [long("searched on two ranks")])
def test_two_ranks_find_the_weights_that_one_does(served, name):
    outcomes, _ = served
    if name not in outcomes:
        pytest.skip("needs two GPUs")
    (two,), (one,) = (engines.answers(outcomes[key]) for key in (name, COMPARED_WITH[name]))
    assert "A16W4_INT4 measured the inputs" in outcomes[name].log
    assert "searches layers of this model alone" not in outcomes[name].log
    assert two[0] == one[0]
    assert two[1] == pytest.approx(one[1], abs=0.02)


@pytest.mark.parametrize("name", ["mixed on two ranks"])
def test_such_a_checkpoint_needs_no_flag_and_two_ranks_can_share_it(served, name):
    outcomes, _ = served
    (one,) = engines.answers(outcomes[COMPARED_WITH[name]])
    assert torch.tensor(one[1]).std() > 1
    assert "2 int8.a16" in outcomes[COMPARED_WITH[name]].log
    if name not in outcomes:
        pytest.skip("needs two GPUs")
    (two,) = engines.answers(outcomes[name])
    assert two[1] == pytest.approx(one[1], abs=0.02)
