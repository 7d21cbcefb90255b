"""`python -m vllm_gemlite quantize`: what it writes, who reads that, and what it refuses."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models
from checkpoints import write_parrot
from loading import configure, fused, gemlite_layers, loaded, weight_of
from low_bit import require
from matrix import long, sample
from vllm_gemlite.export import command, measuring, output, pipeline, planning, platform
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.source import Source
from vllm_gemlite.layers import decisions
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.methods import names

INT4 = "a16w4_int4_hqq"
MIXED = {"targets": {"*.down_proj": "A16W8_INT8", "*.o_proj": f"{INT4}:32", "lm_head": INT4}}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for kind in "qwen3", "phi3", "gpt2", "mixtral", "qwen3_moe", "gpt_oss":
        tiny_models.register([type(tiny_models.write(folder / kind, kind)).__name__])
    return folder


def quantize(source, out, preset=INT4, **options):
    report = pipeline.run(Options(str(source), preset, out, **options))
    return report, json.loads((out / "config.json").read_text())["quantization_config"]


def served(folder, **options):
    """All that the engine computes with: each layer's op, and the bytes of its tensors."""
    with loaded(folder, **options) as model:
        result = {}
        for name, layer in model.named_modules():
            tensors = [
                each for key, each in layer.named_parameters(recurse=False) if "shape" not in key
            ]
            if name in gemlite_layers(model):
                kernel = kernel_of(layer)
                op = kernel.format.name, kernel.int4_weights(layer) is None
                tensors = [
                    each for each in (*kernel.operands(layer), layer.bias) if each is not None
                ]
            else:
                op = (own := decisions.find(layer)) and own.experts
            result[name] = (
                op,
                [(each.dtype, each.stride(), each.cpu().double()) for each in tensors],
            )
        return result


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, (op, tensors) in ours.items():
        assert op == theirs[name][0], name
        for (*kind, values), (*other_kind, others) in zip(tensors, theirs[name][1], strict=True):
            assert kind == other_kind, name
            # NVFP4's one factor is stored as its reciprocal.
            tolerance = 0 if values.dim() else 2e-7
            torch.testing.assert_close(values, others, rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize(
    "preset",
    sample(
        [preset for preset in names.PRESETS if preset != names.INT4],
        *(INT4, "a16w8_int8", "a8w8_fp8_dynamic_block", "nvfp4_dynamic"),
    ),
)
def test_it_serves_with_no_flag_just_what_the_preset_makes(models, tmp_path, preset):
    require(names.PRESETS[preset].setting.format)
    out = tmp_path / "out"
    report, config = quantize(models / "qwen3", out, preset)
    assert "4 layers quantized" in report
    assert_same(served(out), served(models / "qwen3", quantization=preset))
    assert config["quant_method"] == ("hqq" if "hqq" in preset else "compressed-tensors")
    with loaded(out) as model:
        ours = {name: weight_of(layer) for name, layer in gemlite_layers(model).items()}
    old = Source(models / "qwen3")
    jobs = planning.make(old.folder, old.blanks, Options("", preset, out)).plan.jobs
    read = measuring.as_original(old, Source(out), jobs)
    measured = {name.removesuffix(".weight"): read(name).double() for name in old.files}
    torch.testing.assert_close({name: fused(measured, name) for name in ours}, ours)
    # Naming the format gets the method that reads any other tool's checkpoint.
    with loaded(out, quantization=config["quant_method"], linear_backend="gemlite") as model:
        found = {name: weight_of(layer) for name, layer in gemlite_layers(model).items()}
    torch.testing.assert_close(found, ours, rtol=2**-8, atol=0)
    if "hqq" not in preset:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            out, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False)
        )
        weights = {name: layer.weight for name, layer in theirs.named_modules() if "_proj" in name}
        found = {name: fused(weights, name).double() for name in ours}
        torch.testing.assert_close(found, ours, rtol=2**-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "preset", "options", "method", "said"),
    [
        ("phi3", INT4, {}, "hqq", "4 layers quantized"),
        long("phi3", "nvfp4_weightonly", {}, "compressed-tensors", "4 layers quantized"),
        ("qwen3", INT4, MIXED, "gemlite_saved", "5 layers quantized"),
        ("qwen3", INT4, {"ignore": ["*.down_proj"]}, "hqq", f"Not quantized: {DOWN}: skipped"),
        ("mixtral", INT4, {}, "hqq", "3 layers quantized"),
        ("gpt2", "a16w8_int8", {}, "compressed-tensors", "Read by: this wheel, stock vLLM."),
        ("gpt2", "a8w8_int8_dynamic", {}, "compressed-tensors", "Read by: this wheel, stock vLLM."),
        long("gpt2", INT4, {}, "hqq", "4 layers quantized"),
        long("qwen3_moe", "a16w8_int8", {}, "compressed-tensors", "3 layers quantized"),
        ("gpt_oss", INT4, {}, "hqq", "Left for load time: model.layers.0.mlp.experts"),
    ],
)
def test_so_it_does_for_fused_tensors_targets_and_experts(
    models, tmp_path, kind, preset, options, method, said
):
    require(names.PRESETS[preset].setting.format)
    report, config = quantize(models / kind, tmp_path / "out", preset, quantization_config=options)
    assert config["quant_method"] == method
    assert said in report
    expected = served(models / kind, quantization=preset, quantization_config=options)
    assert_same(served(tmp_path / "out"), expected)


def test_stacked_experts_are_stored_one_by_one(models, tmp_path):
    model = tiny_models.write(tmp_path / "stacked", "qwen3_moe")
    save_file(model.state_dict(), tmp_path / "stacked/model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    quantize(tmp_path / "stacked", tmp_path / "out")
    quantize(models / "qwen3_moe", tmp_path / "other")
    ours, theirs = (load_file(tmp_path / each / "model.safetensors") for each in ("out", "other"))
    assert "model.layers.0.mlp.experts.3.up_proj.W_q" in ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_vllms_own_method_reads_int8_experts(models, tmp_path):
    quantize(models / "qwen3_moe", tmp_path / "out", "a16w8_int8")
    experts = "model.layers.0.mlp.experts.routed_experts"
    theirs = served(tmp_path / "out", quantization="compressed-tensors", linear_backend="gemlite")
    assert_same({experts: (None, served(tmp_path / "out")[experts][1])}, {experts: theirs[experts]})


def test_shards_other_formats_and_saved_files_change_nothing(models, tmp_path):
    quantize(models / "qwen3", tmp_path / "whole")
    tiny_models.write(tmp_path / "sharded", "qwen3", shard_size="40KB")
    config = tmp_path / "sharded/config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    shutil.copytree(models / "qwen3", tmp_path / "pickled")
    tensors = tmp_path / "pickled/model.safetensors"
    torch.save(load_file(tensors), tensors.with_name("pytorch_model.bin"))
    tensors.unlink()
    expected = load_file(tmp_path / "whole/model.safetensors")
    for name in "sharded", "pickled":
        out = tmp_path / f"{name} out"
        quantize(tmp_path / name, out, shard_size=0.07)
        files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        shards = {file: load_file(out / file) for file in set(files.values())}
        assert len(shards) > 2
        assert all(
            sum(each.nbytes for each in shard.values()) <= 70_000 for shard in shards.values()
        )
        found = {key: shards[file][key] for key, file in files.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert not list(out.glob("*.bin"))
    assert_same(served(out), served(tmp_path / "whole"))


def damaged(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("qwen3", damaged(lambda it: it.pop(f"{DOWN}.weight")), f"{DOWN}: the checkpoint has no"),
        ("qwen3", damaged(lambda it: it.pop("model.layers.0.mlp.up_proj.weight")), "gate_up_proj"),
        ("qwen3", damaged(lambda it: it[f"{DOWN}.weight"].div_(0)), f"{DOWN}: NaN or infinity"),
        ("qwen3", lambda it: os.truncate(it / "model.safetensors", 9999), "may be damaged"),
        ("qwen3", lambda it: (it / "model.safetensors").unlink(), "has no weights"),
        ("qwen3", lambda it: (it / "config.json").write_text("{"), "Cannot read .*config.json"),
        (
            "qwen3_moe",
            damaged(lambda it: it.pop("model.layers.0.mlp.experts.2.up_proj.weight")),
            "mlp.experts: the checkpoint has no 2.up_proj.weight",
        ),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(
    models, tmp_path, kind, damage, message
):
    damage(shutil.copytree(models / kind, tmp_path / "model"))
    with pytest.raises(ValueError, match=message):
        quantize(tmp_path / "model", tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


def test_a_quantized_model_a_target_that_matches_nothing_and_a_newer_format_are_refused(
    models, tmp_path
):
    with pytest.raises(ValueError, match="has down_proj, which chose no layer"):
        quantize(
            models / "qwen3", tmp_path / "out", quantization_config={"targets": {"down_proj": INT4}}
        )
    quantize(models / "qwen3", tmp_path / "out")
    with pytest.raises(ValueError, match="is quantized already"):
        quantize(tmp_path / "out", tmp_path / "again")
    config = tmp_path / "out/config.json"
    config.write_text(config.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(ValueError, match=r"has format 3\. Install a newer wheel"):
        configure(tmp_path / "out")


@pytest.mark.parametrize("made", ["before", "meanwhile"])
def test_an_existing_folder_is_never_overwritten(models, tmp_path, monkeypatch, capsys, made):
    out, write_json = tmp_path / "out", output.write_json
    if made == "before":
        out.mkdir()
    monkeypatch.setattr(
        output, "write_json", lambda *args: (out.mkdir(exist_ok=True), write_json(*args))
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(platform, "install", lambda: None)
    assert command.quantize(Options(str(models / "qwen3"), INT4, out)) == 2
    assert f"{out} exists" in capsys.readouterr().err
    assert [*tmp_path.rglob("*")] == [out]


@pytest.mark.parametrize("format", [1, 2])
def test_a_checkpoint_of_each_format_still_loads(models, format):
    """It holds a layer in each layout that came with its format, and experts."""
    folder = Path(__file__).with_name(f"saved_format_{format}")
    with loaded(folder) as model:
        sums = {
            name: weight_of(layer).abs().sum().item()
            for name, layer in gemlite_layers(model).items()
        }
        assert decisions.find(model.model.layers[0].mlp.experts.routed_experts).experts
    assert sums == pytest.approx(json.loads((folder / "sums.json").read_text()))


STOPPING = """
import os, sys
from vllm_gemlite import __main__
from vllm_gemlite.export import output

write_json, arguments = output.write_json, sys.argv
for number in map(int, os.environ["SIGNALS"].split()):
    sys.argv = [*arguments, "--out", f"out-{number}"]
    output.write_json = lambda *args: (os.kill(os.getpid(), number), write_json(*args))
    print("STATUS", number, __main__.main(), flush=True)
"""


def test_the_command_works_on_a_plain_install_and_a_stopped_one_leaves_no_checkpoint(tmp_path):
    """Without the testbed: as on a machine with no GPU. The signal 0 lets it finish."""
    model = write_parrot(tmp_path / "model")
    env = {key: value for key, value in os.environ.items() if key != "CPU_TESTBED_KERNELS"}
    env |= {"SIGNALS": f"0 {signal.SIGTERM} {signal.SIGKILL}"}
    done = subprocess.run(
        [sys.executable, "-c", STOPPING, "quantize", model, "--preset", "A16W8_INT8"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("Wrote out-0: 4 layers quantized"), done.stderr[-6000:]
    assert done.stdout.endswith(f"STATUS 0 0\nSTATUS {signal.SIGTERM} 130\n")
    assert "Quantizing: 100%" in done.stderr
    assert sorted(os.listdir(tmp_path / "out-0")) == sorted([*os.listdir(model), "README.md"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out-0").chat_template
    (killed,) = set(tmp_path.iterdir()) - {model, tmp_path / "out-0"}
    assert killed.match(f".out-{signal.SIGKILL}.*.partial")
    assert not (killed / "config.json").exists()
