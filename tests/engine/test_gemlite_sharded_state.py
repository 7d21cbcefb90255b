"""vLLM's sharded state. test_gemlite_checkpoints.py has each real checkpoint's refusal to save."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu_worker import Worker

import layers
from checkpoints import write_llama
from loading import loaded
from matrix import long
from real_checkpoints import folder_of
from schemes import SCHEMES, hqq
from vllm_gemlite.backend import summary

LAYER = r"model\.layers\.0\.self_attn\.\w+_proj"


def worker_with(model):
    return SimpleNamespace(get_model=lambda: model, model_runner=SimpleNamespace(model=model))


@pytest.mark.parametrize("preset", ["A16W8_INT8", None], ids=str)
def test_a_worker_refuses_to_save_a_preset_or_hqq(tmp_path, preset):
    write_llama(tmp_path / "model", None if preset else hqq(4, 32), torch.float16)
    with loaded(tmp_path / "model", quantization=preset) as model:
        for save in Worker.save_sharded_state, Worker.save_tensorized_model:
            with pytest.raises(ValueError, match=f"Cannot save {LAYER}: .*vllm_gemlite quantize"):
                save(worker_with(model), str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_16_bit_model_round_trips_with_the_flag_and_a_preset_refuses_its_state(tmp_path):
    folder = tmp_path / "model"
    write_llama(folder, None, torch.float16)
    with loaded(folder, linear_backend="gemlite") as model:
        Worker.save_sharded_state(worker_with(model), str(folder))
    (folder / "model.safetensors").unlink()
    with loaded(folder, linear_backend="gemlite", load_format="sharded_state") as again:
        torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    with (
        pytest.raises(ValueError, match=f"Cannot load {LAYER}: a sharded state .* quantize"),
        loaded(folder, quantization="A16W8_INT8", load_format="sharded_state"),
    ):
        pass


@pytest.mark.parametrize("name", ["autoawq-w4", long("auto-round-w4-g16"), "llmcompressor-int8"])
def test_gemlite_refuses_to_load_a_sharded_state(name):
    with (
        pytest.raises(ValueError, match=f"Cannot load {LAYER}: a sharded state"),
        loaded(folder_of(name), linear_backend="gemlite", load_format="sharded_state"),
    ):
        pass


def test_fp8_blocks_from_a_sharded_state_are_left_to_vllm(monkeypatch):
    for question in "fp8", "block_fp8":
        name = f"cutlass_scaled_mm_supports_{question}"
        monkeypatch.setattr(torch.ops._C, name, lambda _capability: False, raising=False)
    with layers.worker(capability=89) as config:
        config.load_config.load_format = "sharded_state"
        layer = layers.down(layers.quantization(SCHEMES["fp8-block"].config))
        assert not layers.taken_as(layer)
        assert "a sharded state is arranged for vLLM's own kernels" in summary.line([layer])
