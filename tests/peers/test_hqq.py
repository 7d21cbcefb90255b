"""Checkpoints that the real hqq package wrote, alone and through Transformers 4."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import isolated
import offline
from checkpoints import assert_logprobs, projections, write_llama, write_lora
from loading import configure, fused, gemlite_layers, loaded, multiplies_right, weight_of
from peers import HERE, path_with, with_hqq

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
        *(f"{layout}-{bits}" for layout in LAYOUTS for bits in (1, 2, 4, 8)),
        *("transformers-mixed", "transformers-skipping", "pickle-rows", "pickle-floats"),
    ],
)
def test_a_checkpoint_loads_with_no_flag_and_has_hqqs_own_weights(written, name):
    folder, original = written
    expected = torch.load(folder / f"{name}.pt")
    with loaded(folder / name) as model:
        layers = gemlite_layers()
        assert len(layers) == (6 if "skipping" in name else 8)
        biases = {key: module.bias for key, module in projections(original).items()}
        for key, layer in layers.items():
            torch.testing.assert_close(weight_of(layer).float(), fused(expected, key))
            assert torch.equal(layer.bias.cpu().float(), fused(biases, key))
        assert multiplies_right(layers["model.layers.0.self_attn.o_proj"])
        assert torch.equal(model.lm_head.weight.cpu().float(), original.lm_head.weight)


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (2, 32)])
def test_quantizing_at_load_time_gives_the_hqq_packages_weights(written, tmp_path, bits, group):
    folder, _ = written
    with_hqq("weights", folder / "16-bit", tmp_path / "hqq.pt", bits, group)
    expected = torch.load(tmp_path / "hqq.pt")
    with loaded(folder / "16-bit", quantization=f"A16W{bits}_INT{bits}_HQQ"):
        assert len(gemlite_layers()) == 8
        for name, layer in gemlite_layers().items():
            torch.testing.assert_close(weight_of(layer).float(), fused(expected, name))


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


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ray_workers_serve_one_with_lora_while_gemlites_own_plugin_is_installed(
    written, tmp_path
):
    folder, original = written
    model = write_llama(tmp_path / "unused", None, torch.float16)
    model.load_state_dict(original.state_dict())
    for name, weight in torch.load(folder / "pickle-4.pt").items():
        model.get_submodule(name).weight.copy_(weight)
    adapted = write_lora(tmp_path / "adapter", model)
    options = {"model": str(folder / "pickle-4"), "tensor_parallel_size": 2}
    options |= {"distributed_executor_backend": "ray", "gemlite_autotune": "off"}
    # With this set, the plugin would replace vLLM's classes, and ours would see nothing.
    env = path_with("ray", "gemlite") | {"VLLM_GEMLITE_ENABLE": "1", "RAY_DEDUP_LOGS": "0"}
    launcher = [*isolated.LAUNCHER, "sh", HERE / "on_ray.sh"]

    log, result = offline.run(tmp_path, options, tmp_path / "adapter", env, launcher)

    for expected, answer in zip((model, adapted), result["answers"], strict=True):
        assert_logprobs(expected, *answer, torch.float16)
    assert re.search(r"RayWorker.*gemlite took 8 of 8 layers \(8 uint4.a16\)", log)
    assert not re.search("gemlite enabled for|gemlite vLLM patch|Failed to load plugin", log)
    assert (
        json.loads((folder / "pickle-4" / "config.json").read_text()).get("quantization_config")
        is None
    )
