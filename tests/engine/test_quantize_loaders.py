"""What `quantize` writes is whole, and each program either reads it or raises."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models
from loading import configure, gemlite_layers, loaded, weight_of
from matrix import long, sample
from vllm_gemlite import __main__
from vllm_gemlite.backend import memory
from vllm_gemlite.export import description, dry_run, pipeline, source
from vllm_gemlite.export.options import Options
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.methods import names

INT4, INT8 = "a16w4_int4_hqq", "a16w8_int8"
FIRST = "model.layers.0"
EVERYONE = "Read by: this wheel, stock vLLM, Transformers 5."
TOKENS = torch.arange(10, 30)[None]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def folder_of(kind):
        folder = root / kind
        if folder.exists():
            return folder
        if kind in tiny_models.MULTIMODAL:
            model = tiny_models.write_multimodal(folder, kind)
        else:
            model = tiny_models.write(folder, kind.removeprefix("stacked "))
        if kind.startswith("stacked "):
            save_file(model.state_dict(), folder / "model.safetensors")
        tiny_models.register([type(model).__name__])
        return folder

    return folder_of


def quantize(model, out, preset=INT8, **options):
    return pipeline.run(Options(str(model), preset, out, **options))


def copy_without(model, folder, part):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if part not in name}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors")
    return folder


def assert_refused(folder, message, **options):
    with pytest.raises(ValueError, match=message), loaded(folder, **options):
        pass


NO_EXPERT = "mlp.experts: the checkpoint has no 2.up_proj.weight"


@pytest.mark.parametrize(
    ("kind", "part", "options", "message"),
    [
        ("qwen3", "model.norm.", {}, "model.norm: the checkpoint has no weight"),
        ("qwen3", "embed_tokens", {}, "embed_tokens: the checkpoint has no weight"),
        long("qwen3", "lm_head", {}, "lm_head: the checkpoint has no weight"),
        ("gpt2", "c_fc.bias", {}, "c_fc: the checkpoint has no bias"),
        long("qwen3", "k_proj", {"ignore": ["*.qkv_proj"]}, "qkv_proj: .* has no weight.k"),
        long("qwen3_moe", "mlp.gate.", {}, "mlp.gate: the checkpoint has no weight"),
        ("qwen3_moe", "2.up_proj", {"ignore": ["*.experts"]}, NO_EXPERT),
        long("qwen3_moe", "down_proj", {}, "mlp.experts: the checkpoint has no w2_weight"),
    ],
)
def test_an_original_that_lacks_a_tensor_is_refused(
    original, tmp_path, kind, part, options, message
):
    model = copy_without(original(kind), tmp_path / "model", part)
    with pytest.raises(ValueError, match=message):
        quantize(model, tmp_path / "out", quantization_config=options)
    assert os.listdir(tmp_path) == ["model"]
    assert_refused(model, message, quantization=INT8, quantization_config=options)


def test_vllms_own_switch_lets_it_through(original, tmp_path):
    model = copy_without(original("qwen3"), tmp_path / "model", "model.norm.")
    unchecked = {"enable_weights_track": False}
    with loaded(model, quantization=INT8, model_loader_extra_config=unchecked) as served:
        assert served.model.norm.weight.eq(1).all()


@pytest.mark.parametrize("preset", [INT4, long(INT8)])
def test_a_result_that_lacks_a_tensor_is_refused(original, tmp_path, preset):
    quantize(original("mixtral"), tmp_path / "out", preset)
    for part, message in [
        ("experts.1.w2.", "experts: the checkpoint has no 1.w2.weight_packed"),
        (".w2.", "experts: the checkpoint has no w2_weight_packed"),
        ("model.norm.", "model.norm: the checkpoint has no weight"),
    ]:
        assert_refused(copy_without(tmp_path / "out", tmp_path / f"no {part}x", part), message)


def read(auto, folder):
    model, info = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    with torch.no_grad():
        # vLLM replaces the `__call__` of classes that it has served, which skips their hooks.
        outputs = torch.nn.Module.__call__(model, input_ids=TOKENS)
    return outputs[0].float(), info["missing_keys"]


@pytest.mark.parametrize(
    "kind",
    sample(
        [
            *("qwen3", "phi3", "mixtral", "qwen3_moe", "stacked qwen3_moe", "qwen2_moe"),
            *("deepseek_v3", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava"),
        ],
        *("stacked qwen3_moe", "qwen2_5_vl"),
    ),
)
def test_transformers_reads_it_with_or_without_the_head(original, tmp_path, kind):
    assert EVERYONE in quantize(original(kind), tmp_path / "out")
    auto = transformers.AutoModelForCausalLM
    if kind in tiny_models.MULTIMODAL:
        auto = transformers.AutoModelForImageTextToText
    for model_class in auto, transformers.AutoModel:
        expected, missing_before = read(model_class, original(kind))
        actual, missing = read(model_class, tmp_path / "out")
        if not missing_before:
            assert not missing
            # Rounding may send a token to another expert.
            errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.median() < 0.05


@pytest.mark.parametrize(
    ("kind", "preset", "targets", "readers"),
    [
        ("gpt2", INT8, {}, "this wheel, stock vLLM."),
        long("gpt2", "a8w8_int8_dynamic", {}, "this wheel, stock vLLM."),
        ("qwen3", INT4, {"*.down_proj": INT8}, "this wheel."),
        long("qwen3_vl_moe", INT8, {}, "this wheel, stock vLLM."),
    ],
)
def test_transformers_raises_where_it_would_make_up_weights(
    original, tmp_path, kind, preset, targets, readers
):
    out = tmp_path / "out"
    report = quantize(original(kind), out, preset, quantization_config={"targets": targets})
    assert f"Read by: {readers}" in report
    assert "Not read by Transformers 5: " in report
    with pytest.raises(ValueError, match="Transformers cannot read this model"):
        transformers.AutoModel.from_pretrained(out)


@pytest.mark.parametrize("preset", [INT8, long("a8w8_int8_dynamic")])
def test_vllms_own_method_reads_gpt2_the_right_way_round(original, tmp_path, preset):
    """As published, its names lack `transformer.`."""
    model = shutil.copytree(original("gpt2"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    save_file(tensors, model / "model.safetensors")
    options = {"ignore": ["h.0.mlp.c_fc"]}
    quantize(model, tmp_path / "out", preset, quantization_config=options)
    stock = {"quantization": "compressed-tensors", "linear_backend": "gemlite"}
    with loaded(tmp_path / "out", **stock) as served:
        assert len(gemlite_layers(served)) == 3
        for name, layer in gemlite_layers(served).items():
            weight = tensors[f"{name.removeprefix('transformer.')}.weight"].T.double()
            assert (weight_of(layer).cpu() - weight).norm() < 0.01 * weight.norm()


def test_the_trials_notice_a_description_that_misses_a_layer(original, tmp_path, monkeypatch):
    monkeypatch.setattr(description, "_target", lambda *_: "re:.*self_attn.*_proj$")
    report = quantize(original("qwen3"), tmp_path / "out")
    assert "Read by: this wheel.\nNot read by stock vLLM: " in report
    assert f"Transformers 5: it has no place for {FIRST}.mlp.down_proj" in report


@pytest.mark.long
def test_whispers_made_up_bias_is_loaded_or_the_format_refused(tmp_path):
    sizes = {"vocab_size": 256, "d_model": 128, "pad_token_id": 2, "decoder_start_token_id": 1}
    for half in "encoder", "decoder":
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 256}
    config = transformers.WhisperConfig(**sizes, bos_token_id=1, eos_token_id=0)
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    tiny_models.register([type(model).__name__])
    with pytest.raises(ValueError, match=r"vLLM would not load it .*has no bias\.k"):
        quantize(tmp_path / "model", tmp_path / "out", INT4)
    assert EVERYONE in quantize(tmp_path / "model", tmp_path / "out")
    with loaded(tmp_path / "out") as served:
        assert gemlite_layers(served)


def test_side_files_and_adapters_are_copied(original, tmp_path):
    model = shutil.copytree(original("qwen3"), tmp_path / "model")
    kept = ["readout.safetensors", "adapter_model.safetensors", "speech-lora/adapter_model.bin"]
    kept += ["2_Dense/model.safetensors", "2_Dense/config.json", "heads/linear.pth"]
    dropped = ["pytorch_model.bin", "onnx/config.json", "checkpoint-9/model.safetensors", ".git/x"]
    for name in kept + dropped:
        (model / name).parent.mkdir(exist_ok=True)
        save_file({"weight": torch.randn(3, 128)}, model / name)
    quantize(model, tmp_path / "out")
    for name in kept:
        assert (tmp_path / "out" / name).read_bytes() == (model / name).read_bytes()
    assert not [name for name in dropped if (tmp_path / "out" / name).exists()]
    with loaded(tmp_path / "out") as served:
        assert len(gemlite_layers(served)) == 4


@pytest.mark.long
@pytest.mark.parametrize("shard_size", ["1MB", "1GB"])
def test_a_head_in_a_side_file_is_loaded_and_missed(tmp_path, shard_size):
    rope = tiny_models.QWEN_ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 3, 3]}
    text = tiny_models.BASE | {"num_hidden_layers": 2, "head_dim": 64, "num_attention_heads": 2}
    text |= {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=tiny_models.QWEN_TOWER, **tiny_models.QWEN_TOKENS
    )
    model, head = tmp_path / "model", torch.randn(3, 128).bfloat16()
    backbone = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    backbone.save_pretrained(model, max_shard_size=shard_size)
    codes = {"format_version": 1, "codes": list("ABC"), "token_ids": [10, 11, 12]}
    (model / "decision_config.json").write_text(json.dumps(codes))
    tiny_models.register(["D3ForSequenceClassification"])
    with pytest.raises(ValueError, match="vLLM cannot load"):
        quantize(model, tmp_path / "out")
    save_file({"weight": head}, model / "readout.safetensors")
    quantize(model, tmp_path / "out")
    with loaded(tmp_path / "out") as served:
        assert torch.equal(served.score.weight.cpu().bfloat16(), head)


def test_ignore_and_targets_take_the_checkpoints_names(original, tmp_path):
    block = "model.language_model.layers.0"
    options = {"ignore": [f"{block}.mlp.down_proj", "model.visual.*"]}
    options["targets"] = {r"re:model\.language_model\..*\.[qkv]_proj": f"{INT4}:16"}
    quantize(original("qwen3_vl"), tmp_path / "out", f"{INT4}:32", quantization_config=options)
    at_load = {"quantization": INT4, "quantization_config": options}
    for folder, flags, group in (original("qwen3_vl"), at_load, 64), (tmp_path / "out", {}, 32):
        with loaded(folder, **flags) as served:
            groups = {
                name.rpartition(".")[2]: layer.input_size
                // len(kernel_of(layer).operands(layer).scales)
                for name, layer in gemlite_layers(served).items()
            }
        assert groups == {"qkv_proj": 16, "o_proj": group, "gate_up_proj": group}


def test_an_ignore_that_matches_nothing_is_refused_unless_it_is_stored(original, tmp_path):
    options = {"ignore": ["lm_head", "*.[qkv]_proj", "*.q_proj", "down_proj"]}
    with pytest.raises(ValueError, match="`ignore` has down_proj, which matches no layer"):
        quantize(original("qwen3"), tmp_path / "out", quantization_config=options)
    quantize(original("qwen3"), tmp_path / "out")
    path = tmp_path / "out/config.json"
    config = json.loads(path.read_text())
    config["quantization_config"]["vllm_gemlite"]["options"] = options
    path.write_text(json.dumps(config))
    with loaded(tmp_path / "out") as served:
        configure(tmp_path / "out").quant_config.check_patterns(served.modules())
        assert len(gemlite_layers(served)) == 4


@pytest.mark.parametrize("sign", ["hf_quant_config.json", "text_config", "float8"])
def test_a_quantized_original_is_refused_however_it_shows(original, tmp_path, sign):
    model = shutil.copytree(original("qwen3"), tmp_path / "model")
    if sign == "float8":
        tensors = load_file(model / "model.safetensors")
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
        save_file(tensors, model / "model.safetensors")
    elif sign == "text_config":
        (model / "config.json").write_text(json.dumps({sign: {"quantization_config": {"bits": 4}}}))
    else:
        (model / sign).write_text("{}")
    with pytest.raises(ValueError, match="is quantized already"):
        quantize(model, tmp_path / "out")


def test_a_dry_run_gives_the_sizes_from_the_hubs_headers(original, tmp_path, monkeypatch):
    model = original("qwen3_moe")
    hub = shutil.copytree(model, tmp_path / "hub", ignore=shutil.ignore_patterns("*.safetensors"))
    headers = huggingface_hub.get_local_safetensors_metadata(model)

    def download(name, allow_patterns, **_):
        assert not source._matches("model.safetensors", allow_patterns)
        return hub

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda *_, **__: headers)
    monkeypatch.setattr(names, "PRESETS", {name: names.PRESETS[name] for name in (INT4, INT8)})
    report = dry_run.run(Options("some/model", INT4, None, dry_run=True))
    assert f"With every preset:\n  Not quantized: {FIRST}.mlp.gate: a router." in report
    quantize(model, tmp_path / "out")
    size = sum(tensor.nbytes for tensor in load_file(tmp_path / "out/model.safetensors").values())
    (row,) = (line for line in report.splitlines() if line.startswith("A16W8_INT8"))
    assert memory.size(size) in row


@pytest.mark.long
def test_a_dry_run_lists_every_preset(original):
    report = dry_run.run(Options(str(original("qwen3_moe")), INT4, None, dry_run=True))
    rows = [line.split() for line in report.splitlines()[2 : 2 + len(names.PRESETS)]]
    assert [(row[0].lower(), row[2]) for row in rows] == [(name, "MiB") for name in names.PRESETS]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "A16W8_IN8", "--dry-run"], "Did you mean A16W8_INT8?"),
        (["--preset", f"{INT4}:7", "--dry-run"], "must be a positive multiple of 8"),
        (["--preset", f"{INT4}:32"], "arguments are required: --out"),
    ],
)
def test_bad_arguments_are_explained(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("sys.argv", ["", "quantize", "model", *arguments])
    with pytest.raises(SystemExit, match="2"):
        __main__.main()
    assert message in capsys.readouterr().err


def test_a_wrong_name_gets_a_suggestion_from_the_server_too(original, monkeypatch):
    wrong, model = "A16W8_IN8", original("qwen3")
    targets = {"quantization": INT4, "quantization_config": {"targets": {"*": wrong}}}
    monkeypatch.setenv("VLLM_GEMLITE_ONTHEFLY_QUANT", wrong)
    for options in {"quantization": wrong}, targets, {}:
        with pytest.raises(ValueError, match=r"Did you mean A16W8_INT8\?"):
            configure(model, **options)
