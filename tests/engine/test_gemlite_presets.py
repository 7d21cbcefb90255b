"""Which layers of which models a preset takes, through vLLM's real loader."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.models import qwen3_moe

import architecture_weights
import architectures
import tiny_models
from loading import configure, gemlite_layers, loaded, multiplies_right, weight_of
from low_bit import DEVICE, require
from matrix import long, sample
from vllm_gemlite.backend import memory, startup, summary
from vllm_gemlite.export import pipeline
from vllm_gemlite.export.options import Options
from vllm_gemlite.formats import integer_zeros, packing, quantizers, slicing
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.layers import decisions
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.methods import experts, names

INT4 = "A16W4_INT4_HQQ"
FIRST = "model.layers.0"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    for kind in "qwen3", "qwen3_moe", "qwen2_moe", "deepseek_v3":
        tiny_models.register([type(tiny_models.write(folder / kind, kind)).__name__])
    return folder


def reasons(model):
    records = [decision for _, decision in decisions.among(model.modules())]
    return {decision.name: decision.reason for decision in records if decision.reason}


def experts_of(model):
    return next(each for each in model.modules() if isinstance(each, RoutedExperts))


def formats(model):
    return {
        name.rpartition(".")[2]: (kernel_of(layer).format.name, kernel_of(layer).group)
        for name, layer in gemlite_layers(model).items()
    }


@pytest.mark.parametrize(("width", "share"), [(128, 0.2696), (96, 0.2891)])
def test_int4_experts_take_under_30_percent_of_their_bytes(tmp_path, width, share):
    """Groups of 64 do not divide 96, so it gets groups of 32."""
    tiny_models.write(tmp_path, "qwen3_moe", moe_intermediate_size=width)
    with loaded(tmp_path, quantization=INT4) as model:
        sizes = memory.measure([experts_of(model)])
    assert sizes.before == 4 * 3 * 128 * width * 2
    assert sizes.after / sizes.before == pytest.approx(share, abs=0.001)


@pytest.mark.parametrize(
    "preset", sample(names.PRESETS, "a16w8_int8", "a8w8_int8_dynamic", "mxfp4_weightonly")
)
def test_each_preset_quantizes_the_experts_and_says_why_if_not_as_usual(models, preset):
    """test_cuda_choices.py has what each card gets. The testbed has only a kernel for integers."""
    format = names.PRESETS[preset].setting.format
    require(format)
    with loaded(models / "qwen3_moe", quantization=preset) as model:
        line, sizes = summary.line(list(model.modules())), memory.measure([experts_of(model)])
        chosen = decisions.find(experts_of(model)).experts.format
    assert f"1 {chosen} experts" in line
    assert sizes.after < (0.3 if FORMATS[format].bits <= 4 else 0.55) * sizes.before
    usual = experts.FORMATS[format][0]
    excuse = f"In another format: {FIRST}.mlp.experts: no kernel is known to serve {usual} experts"
    assert (excuse in line) == (chosen != usual)


def test_integer_zeros_lose_no_more_than_hqqs_and_less_than_plain_rounding():
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(5.0).sample((256, 512)).div(50).bfloat16()
    groups = weight.float().view(256, -1, 64)

    def loss(codes, scales, zeros):
        values = (codes.view_as(groups).float() - zeros[..., None]) * scales[..., None].float()
        return ((values - groups).norm() / groups.norm()).item()

    words, scales, zeros = integer_zeros.quantize(weight, 4, 64)
    ours = loss(packing.unpack(words, 4), scales, integer_zeros.unpack_zeros(zeros))
    hqq = quantizers.quantize(weight, FORMATS["uint4.a16"], 64)
    theirs = loss(packing.unpack(hqq.weight.T, 4), hqq.scales.T, hqq.zeros.T)
    low, high = groups.aminmax(dim=2)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    plain = loss(
        (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15), scales, zeros
    )
    assert ours < 1.01 * theirs
    assert ours < 0.97 * plain


@pytest.mark.parametrize("value", [0.0, 0.25, -3.0])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_group_of_equal_weights_keeps_its_value(bits, value):
    words, scales, zeros = integer_zeros.quantize(torch.full((8, 32), value).half(), bits, 32)
    zeros = 128 if zeros is None else integer_zeros.unpack_zeros(zeros)
    values = (packing.unpack(words, bits).float() - zeros) * scales
    torch.testing.assert_close(values, torch.full((8, 32), value), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [(None, "the checkpoint has no 2.up_proj.weight"), (torch.inf, "NaN or infinity")],
)
def test_damaged_experts_are_refused(tmp_path, change, message):
    tiny_models.write(tmp_path, "qwen3_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    weight = tensors.pop(name := f"{FIRST}.mlp.experts.2.up_proj.weight")
    save_file(tensors | ({name: weight * change} if change else {}), tmp_path / "model.safetensors")
    with (
        pytest.raises(ValueError, match=f"Cannot load {FIRST}.mlp.experts: {message}"),
        loaded(tmp_path, quantization=INT4),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization_config": {"ignore": ["*.experts"]}}, "skipped"),
        ({"hf_overrides": {"moe_intermediate_size": 48}}, "need widths that 32 divides"),
    ],
)
def test_experts_that_cannot_be_taken_stay_in_16_bits(testbed, models, options, reason):
    options = {"quantization": INT4, "load_format": "dummy"} | options
    with loaded(models / "qwen3_moe", **options) as model:
        assert reason in decisions.find(experts_of(model)).reason
        assert experts_of(model).w13_weight.dtype == torch.bfloat16


def test_experts_that_the_model_never_quantizes_are_named_at_start(testbed, models, monkeypatch):
    build = qwen3_moe.FusedMoEFactory
    monkeypatch.setattr(
        qwen3_moe, "FusedMoEFactory", lambda **options: build(**options | {"quant_config": None})
    )
    with loaded(models / "qwen3_moe", quantization=INT4, load_format="dummy") as model:
        line = summary.line(list(model.modules()))
    assert f"{FIRST}.mlp.experts: the model never quantizes it, so left in 16 bits" in line


def test_the_user_hears_of_experts_in_16_bits_before_they_take_their_memory(models, monkeypatch):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    warnings = []
    monkeypatch.setattr(experts.logger, "warning_once", lambda *parts: warnings.append(parts))
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "__init__", run_out)
    options = {"quantization": INT4, "moe_backend": "emulation"}
    with pytest.raises(torch.OutOfMemoryError), loaded(models / "qwen3_moe", **options):
        pass
    ((text, cause),) = warnings
    assert text % cause == (
        "The experts will load in 16 bits, and need that memory: no kernel is known to serve "
        "uint4.a16 experts rightly with --moe-backend emulation."
    )


def test_experts_with_lora_do_not_go_to_a_kernel_that_would_ignore_it(testbed, models):
    """The CPU has no kernel for 16-bit experts with LoRA, so the model is built without."""
    with loaded(models / "qwen3_moe", quantization=INT4, moe_backend="triton") as model:
        layer = experts_of(model)
        layer.moe_config.is_lora_enabled = True
        with pytest.raises(decisions.Declined, match="LoRA"):
            experts.load_time_method(layer, names.Setting.parse(INT4))


def test_routers_are_left_and_shared_experts_are_not(models):
    with loaded(models / "qwen3_moe", quantization=INT4) as model:
        assert reasons(model) == {f"{FIRST}.mlp.gate": "a router, so left in 16 bits"}
    with loaded(models / "qwen2_moe", quantization=INT4) as model:
        assert reasons(model).keys() == {f"{FIRST}.mlp.gate", f"{FIRST}.mlp.shared_expert_gate"}
        assert formats(model).keys() == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}


@pytest.mark.parametrize(
    "preset", ["A16W8_INT8", long("A8W8_INT8_DYNAMIC"), long("A8W8_FP8_DYNAMIC")]
)
@pytest.mark.parametrize("fp8_prefill", [False, long(True)])
def test_mla_projects_its_cached_context_rightly(models, preset, fp8_prefill):
    """The CPU platform has no prefix cache for MLA, so these are the lines that run on a hit."""
    require(names.PRESETS[preset.lower()].setting.format)
    tensors = load_file(models / "deepseek_v3/model.safetensors")
    with loaded(models / "deepseek_v3", quantization=preset) as model:
        layer = model.model.layers[0].self_attn.kv_b_proj
        cached = torch.randn(5, 512).bfloat16()
        dtype = _get_kv_b_proj_input_dtype(layer, fp8_prefill) or cached.dtype
        actual = layer(cached.to(DEVICE, dtype))[0].cpu().float()
        assert "directly" in reasons(model)[f"{FIRST}.self_attn.fused_qkv_a_proj"]
        assert {"q_b_proj", "o_proj"} <= formats(model).keys()
    expected = cached.float() @ tensors[f"{FIRST}.self_attn.kv_b_proj.weight"].float().T
    assert (actual - expected).norm() < 0.005 * expected.norm()


def test_a_checkpoints_layer_whose_weight_is_read_directly_gets_vllms_kernel(models, tmp_path):
    pipeline.run(Options(str(models / "deepseek_v3"), "a8w8_int8_dynamic", tmp_path / "out"))
    path = tmp_path / "out/config.json"
    config = json.loads(path.read_text())
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:.*_b_proj"]
    config["quantization_config"]["ignore"] = []
    del config["quantization_config"]["vllm_gemlite"]
    path.write_text(json.dumps(config))
    model = architectures.build(configure(tmp_path / "out", linear_backend="gemlite"))
    attention = model.model.layers[0].self_attn
    assert kernel_of(attention.q_b_proj)
    assert not kernel_of(attention.kv_b_proj)
    assert decisions.find(attention.kv_b_proj).reason.endswith("its weight directly")
    assert type(attention.kv_b_proj.scheme.kernel).__module__.startswith("vllm.")
    assert attention.kv_b_proj.weight.dtype == torch.int8


@pytest.mark.parametrize("kind", [long("gemma3"), "llava"])
def test_a_tower_keeps_its_own_weights(tmp_path, monkeypatch, kind):
    original = tiny_models.write_multimodal(tmp_path, kind)
    tiny_models.register([type(original).__name__])
    with loaded(tmp_path, quantization=INT4) as model:
        assert all(name.startswith("language_model.") for name in gemlite_layers(model))
        assert len(gemlite_layers(model)) == 4
        name = "vision_tower.vision_model.encoder.layers.0.mlp.fc1"
        assert reasons(model)[name] == "part of a vision or audio tower, so left in 16 bits"
        (theirs,) = (each for key, each in original.named_modules() if key.endswith("0.mlp.fc1"))
        x = torch.randn(3, 64).bfloat16()
        actual = model.get_submodule(name)(x.to(DEVICE))[0].cpu()
        torch.testing.assert_close(actual, theirs(x), atol=2e-3, rtol=2e-2)
    monkeypatch.setenv("VLLM_GEMLITE_SKIP_MODULES", "lm_head")
    with loaded(tmp_path, quantization=INT4) as model:
        assert name in gemlite_layers(model)


def test_targets_give_modules_other_presets_and_groups_and_can_name_the_head(models):
    targets = {
        "*.down_proj": "A16W8_INT8",
        "re:.*[qkv]_proj": f"{INT4}:32",
        "lm_head": "a16w8_int8",
    }
    options = {"quantization": INT4, "quantization_config": {"targets": targets}}
    with loaded(models / "qwen3", **options) as model:
        assert formats(model) == {
            "qkv_proj": ("uint4.a16", 32),
            "o_proj": ("uint4.a16", 64),
            "gate_up_proj": ("uint4.a16", 64),
            "down_proj": ("int8.a16", -1),
            "lm_head": ("int8.a16", -1),
        }
        head = load_file(models / "qwen3/model.safetensors")["lm_head.weight"]
        assert (weight_of(model.lm_head) - head).norm() < 0.01 * head.float().norm()
        assert multiplies_right(model.lm_head)


def test_a_broad_target_does_not_mean_the_head_and_a_tied_head_is_left(models, tmp_path):
    with loaded(
        models / "qwen3", quantization=INT4, quantization_config={"targets": {"*": "A16W8_INT8"}}
    ) as model:
        assert set(formats(model).values()) == {("int8.a16", -1)}
        assert "lm_head" not in formats(model)
    tiny_models.write(tmp_path, "qwen3", tie_word_embeddings=True)
    head = {"targets": {"lm_head": INT4}}
    with loaded(tmp_path, quantization=INT4, quantization_config=head) as model:
        assert reasons(model) == {"lm_head": "tied to the input embeddings, so left in 16 bits"}
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("quantization", "targets", "message"),
    [
        (INT4, {"*.q_proj": "A16W8_INT8"}, "qkv_proj: vLLM fuses several matrices into it"),
        (INT4, {"*": "A16W8_INT8:64"}, "has a group size, which only INT4 and INT2 presets take"),
        (INT4, {"*": f"{INT4}:0"}, "must be a positive multiple of 8"),
        (INT4, {"*": "fp8_per_block"}, "can have only `ignore`, `moe`, and presets in `targets`"),
        (INT4, {"down_proj": "A16W8_INT8"}, "has down_proj, which chose no layer"),
        ("online", {"*": INT4}, "so --quantization must name a preset too"),
    ],
)
def test_a_bad_target_is_refused(models, quantization, targets, message):
    options = {"quantization": quantization, "quantization_config": {"targets": targets}}
    with pytest.raises(ValueError, match=message), loaded(models / "qwen3", **options) as model:
        startup.start_gemlite(configure(models / "qwen3", **options), DEVICE, [model])


def test_a_monokernel_is_refused(models):
    with pytest.raises(ValueError, match="--monokernel reads weights itself"):
        configure(models / "qwen3", quantization=INT4, kernel_config={"monokernel": True})


SLICE = ["DeepseekV4ForCausalLM", "K2HorizonForCausalLM", "Lfm2MoeForCausalLM"]
SLICE += ["Qwen3NextForCausalLM", "Qwen2AudioForConditionalGeneration", "ModernVBertModel"]


def test_layers_with_loaders_of_the_models_own_get_their_weights(testbed, tmp_path):
    """Mamba's replace vLLM's. `make test-long` does this for every text architecture."""
    tiny_models.register(["FalconH1ForCausalLM"])
    assert architecture_weights.check("falcon_h1", tmp_path) == "right"


def test_every_layer_of_a_model_is_taken_or_left_with_a_reason(models):
    model = architectures.build(configure(models / "deepseek_v3"), INT4.lower())
    outcomes, faults = architectures.account(model, multimodal=False)
    assert not faults
    assert outcomes["lm_head"] == outcomes[f"{FIRST}.self_attn.o_proj"] == "taken"
    assert "reads its weight directly" in outcomes[f"{FIRST}.self_attn.kv_b_proj"]


@pytest.mark.long
def test_every_layer_of_some_architectures_is_accounted_for():
    """`python -m architectures` does this for the whole registry."""
    done = subprocess.run(
        [sys.executable, "-m", "architectures", *SLICE],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    lines = [line.split(" ", 3) for line in done.stdout.splitlines() if line.startswith("SURVEY")]
    results = {name: json.loads(result) for _, _, name, result in lines}
    assert {name: each.get("faults", each) for name, each in results.items()} == {
        name: [] for name in SLICE
    }, done.stderr[-4000:]
    layers = results["DeepseekV4ForCausalLM"]["layers"]["a16w4_int4_hqq"]
    assert "reads its weight directly" in layers[f"{FIRST}.attn.wo_a"]
    assert layers[f"{FIRST}.attn.wo_b"] == "taken"


@pytest.mark.parametrize(
    "preset",
    sample(names.PRESETS, names.INT4, INT4.lower(), "a8w8_fp8_dynamic_block", "nvfp4_dynamic"),
)
def test_quantizing_needs_no_more_memory_than_the_layer_and_slices_change_nothing(
    preset, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/engine")
    from quantizer_memory import linear_share, quantize

    setting, parts = names.PRESETS[preset].setting, [640, 384]
    torch.manual_seed(0)
    weight = (torch.randn(1024, 512) / 50).bfloat16()
    assert linear_share(weight, setting, parts) <= 1
    sliced = quantize(weight, setting, parts)
    monkeypatch.setattr(slicing, "weights_per_slice", lambda total: total)
    assert linear_share(weight, setting, parts) > 2
    whole = quantize(weight, setting, parts)
    for ours, theirs in zip(sliced, whole, strict=True):
        assert ours is theirs is None or torch.equal(ours.double(), theirs.double())
