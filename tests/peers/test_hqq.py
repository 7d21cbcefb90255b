"""Checkpoints that the real hqq package wrote, alone and through Transformers 4."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
from checkpoints import projections, write_llama
from loading import configure, fused, gemlite_layers, loaded, multiplies_right, weight_of
from matrix import long, sample
from peers import with_hqq
from vllm_gemlite.export import pipeline
from vllm_gemlite.export.options import Options

LAYOUTS = ["transformers", "pickle", "safetensors"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hqq")
    model = write_llama(folder / "16-bit", None, torch.float16)
    with_hqq("checkpoints", folder / "16-bit", folder)
    return folder, model


@pytest.mark.parametrize(
    "name",
    [
        *sample(
            (f"{layout}-{bits}" for layout in LAYOUTS for bits in (1, 2, 4, 8)),
            *("transformers-4", "pickle-1", "safetensors-2"),
        ),
        *("transformers-mixed", "transformers-skipping", "pickle-rows", "pickle-floats"),
    ],
)
def test_a_checkpoint_loads_with_no_flag_and_has_hqqs_own_weights(written, name):
    folder, original = written
    expected = torch.load(folder / f"{name}.pt")
    with loaded(folder / name) as model:
        layers = gemlite_layers(model)
        assert len(layers) == (6 if "skipping" in name else 8)
        biases = {key: module.bias for key, module in projections(original).items()}
        for key, layer in layers.items():
            torch.testing.assert_close(weight_of(layer).float(), fused(expected, key))
            assert torch.equal(layer.bias.cpu().float(), fused(biases, key))
        assert multiplies_right(layers["model.layers.0.self_attn.o_proj"])
        assert torch.equal(model.lm_head.weight.cpu().float(), original.lm_head.weight)


@pytest.mark.parametrize(("bits", "group"), [(4, 64), long(2, 32)])
def test_quantizing_at_load_time_gives_the_hqq_packages_weights(written, tmp_path, bits, group):
    folder, _ = written
    with_hqq("weights", folder / "16-bit", tmp_path / "hqq.pt", bits, group)
    expected = torch.load(tmp_path / "hqq.pt")
    with loaded(folder / "16-bit", quantization=f"A16W{bits}_INT{bits}_HQQ") as model:
        assert len(gemlite_layers(model)) == 8
        for name, layer in gemlite_layers(model).items():
            torch.testing.assert_close(weight_of(layer).float(), fused(expected, name))


def test_transformers_reads_what_quantize_writes(tmp_path):
    """Experts included. Their zero points are whole numbers, which hqq takes as any others."""
    original = tiny_models.write(tmp_path / "16-bit", "mixtral", torch.float16)
    pipeline.run(Options(str(tmp_path / "16-bit"), "a16w4_int4_hqq", tmp_path / "out"))
    with_hqq("read", tmp_path / "out", tmp_path / "read.pt")
    logits, weights = torch.load(tmp_path / "read.pt")
    assert len(weights) == 4 + 4 * 3
    with loaded(tmp_path / "out") as model:
        for name, layer in gemlite_layers(model).items():
            torch.testing.assert_close(weight_of(layer).float(), fused(weights, name))
    expected = tiny_models.dequantize(original)(torch.arange(3, 23)[None]).logits
    torch.testing.assert_close(logits.float(), expected, atol=0.03, rtol=0)


TRANSFORMERS_5 = """
import sys, transformers
sys.path.append(sys.argv[1])  # For hqq alone.
assert transformers.__version__.startswith("5")
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2])
"""


@pytest.mark.long
def test_transformers_5_raises_though_hqq_is_installed(tmp_path):
    tiny_models.write(tmp_path / "16-bit", "qwen3")
    pipeline.run(Options(str(tmp_path / "16-bit"), "a16w4_int4_hqq", tmp_path / "out"))
    arguments = [Path(os.environ["PEERS"], "hqq"), tmp_path / "out"]
    command = [sys.executable, "-c", TRANSFORMERS_5, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "Transformers 5 cannot read hqq's layout" in done.stderr


@pytest.mark.long
def test_transformers_4_raises_for_conv1d_layers(tmp_path):
    tiny_models.write(tmp_path / "16-bit", "gpt2")
    pipeline.run(Options(str(tmp_path / "16-bit"), "a16w4_int4_hqq", tmp_path / "out"))
    with pytest.raises(AssertionError, match="Transformers cannot read this model"):
        with_hqq("read", tmp_path / "out", tmp_path / "read.pt")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("3-bit", "down_proj: gemlite needs weights of 1, 2, 4 or 8 bits, not 3"),
        ("axis-0", "down_proj: gemlite needs HQQ's groups along axis 1"),
        ("unlike", "gate_up_proj: .*gate_proj has 4 bits in groups of 64, up_proj has 2 bits"),
    ],
)
def test_what_gemlite_cannot_run_is_refused_with_the_layer_and_the_cause(written, name, message):
    with (
        pytest.raises(ValueError, match=rf"Cannot load model\.layers\.0\.mlp\.{message}"),
        loaded(written[0] / name),
    ):
        pass


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("zero", None, "the checkpoint has no zero"),
        ("W_q", None, "the checkpoint has no W_q"),
        ("W_q", lambda packed: packed[1:], r"its W_q \[575, 64\], scale \[1152, 1\] and zero"),
        ("shape", lambda shape: shape // 2, "1152 groups of 64 do not make 96 whole rows of 192"),
        ("scale", lambda scale: scale / 0, "NaN or infinity in its scales"),
    ],
)
def test_a_damaged_checkpoint_is_refused_likewise(written, tmp_path, key, change, message):
    folder = shutil.copytree(written[0] / "safetensors-4", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensor = tensors.pop(name := f"model.layers.1.mlp.down_proj.{key}")
    save_file(tensors | ({name: change(tensor)} if change else {}), folder / "model.safetensors")
    with (
        pytest.raises(
            ValueError, match=rf"Cannot load model\.layers\.1\.mlp\.down_proj: {message}"
        ),
        loaded(folder),
    ):
        pass


def test_a_file_that_is_cut_short_or_holds_no_hqq_weights_is_named(written, tmp_path):
    folder = shutil.copytree(written[0] / "pickle-4", tmp_path / "model")
    (folder / "qmodel.pt").write_bytes((folder / "qmodel.pt").read_bytes()[:9999])
    with pytest.raises(ValueError, match=r"Cannot read .*qmodel\.pt, which may be damaged"):
        configure(folder)
    with pytest.raises(ValueError, match="16-bit has no HQQ weights"):
        configure(written[0] / "16-bit", quantization="hqq")
