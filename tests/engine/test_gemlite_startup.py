"""A worker's start with real models: what each kernel takes, and a planted fault in ours."""

import logging
import re
from unittest import mock

import pytest
import torch
from vllm.config import ParallelConfig, get_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

import tiny_models
from checkpoints import projections, write_llama
from layers import runs_int4
from loading import fused, gemlite_layers, loaded, multiplies_right, weight_of
from low_bit import DEVICE
from matrix import sample
from real_checkpoints import folder_of
from schemes import SCHEMES, gptq
from vllm_gemlite.backend import startup, time_limit, warm_up
from vllm_gemlite.gemm.gemlite import launch as gemlite_launch
from vllm_gemlite.gemm.int4 import launch, op, self_check

CHECK, MULTIPLY = self_check.Sample.check, launch.multiply
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def no_plans():
    with mock.patch.dict(op.plans, clear=True):
        yield


def start(model):
    """The lines that are logged, by level, and the compile cache's key."""
    config, records = get_current_vllm_config(), []
    handler = logging.Handler()
    handler.emit = records.append
    with (
        mock.patch.object(startup.logger, "handlers", [handler]),
        mock.patch.object(warm_up.logger, "handlers", [handler]),
    ):
        startup.start_gemlite(config, torch.device(DEVICE), [model, None])
    lines = {
        level: [each.getMessage() for each in records if each.levelname == level]
        for level in ("INFO", "WARNING")
    }
    return lines, repr(config.compile_factors())


def checking_down_proj_only():
    """The real check, for the one shape with a fault. The interpreter takes seconds for each."""

    def check(checked, *args, **kwargs):
        if checked.weights.k == 384:
            CHECK(checked, *args, **kwargs)

    return mock.patch.object(self_check.Sample, "check", check)


def losing_a_part_of_k(x, weights, *rest):
    if weights.k == 384:
        x = torch.cat([x[:, :256], x[:, 256:] * 0], 1)
    return MULTIPLY(x, weights, *rest)


def test_the_line_counts_each_kernel_and_the_option_gives_gemlite_every_layer(tmp_path):
    scheme = gptq(4, 64, True)
    write_llama(tmp_path / "model", scheme, torch.float16, widen_the_scales_of_down_proj)
    lines, keys = [], set()
    for kernels in "auto", "gemlite":
        with loaded(tmp_path / "model", linear_backend="gemlite", gemlite_kernels=kernels) as model:
            logged, key = start(model)
            lines.append(logged["INFO"][0].partition(" Weights: ")[0])
            keys.add(key)
            assert not logged["WARNING"]
    took = "gemlite took 8 of 8 layers (8 uint4.a16). Kernels: "
    assert lines == [f"{took}7 int4, 1 gemlite.", f"{took}8 gemlite."]
    assert len(keys) == 2


def test_the_line_gives_the_bytes_and_a_warning_follows_if_most_are_left(tmp_path):
    tiny_models.register([type(tiny_models.write(tmp_path, "mixtral", torch.float16)).__name__])
    options = {"quantization": "A16W4_INT4_HQQ", "gemlite_autotune": "off"}
    with loaded(tmp_path, **options) as model:
        logged, _ = start(model)
    assert logged["INFO"][0].endswith("Weights: 0.60 MiB in 16 bits, 0.25 MiB now.")
    assert not logged["WARNING"]
    with loaded(tmp_path, quantization_config={"ignore": ["*.experts"]}, **options) as model:
        logged, _ = start(model)
    assert logged["WARNING"][0].startswith("Most of the model is not quantized: ")


def widen_the_scales_of_down_proj(tensors):
    tensors[f"{DOWN}.scales"][0, 0] = 200


@pytest.mark.parametrize("name", sample(["gptq-v2-4-sym", "ct-4-row-asym", None], "gptq-v2-4-sym"))
def test_a_shape_that_fails_its_check_goes_to_gemlites_kernels_with_one_warning(tmp_path, name):
    twin = write_llama(tmp_path / "model", SCHEMES.get(name), torch.float16)
    options = {"linear_backend": "gemlite", "quantization": None if name else "A16W4_INT4_HQQ"}
    with loaded(tmp_path / "model", gemlite_autotune="off", **options) as model:
        layers = gemlite_layers(model)
        _, sound_key = start(model)
        before = weight_of(layers[DOWN])
        if name:
            weights = {key: module.weight for key, module in projections(twin).items()}
            assert torch.equal(before.float(), fused(weights, DOWN))

        with checking_down_proj_only(), mock.patch.object(launch, "multiply", losing_a_part_of_k):
            logged, key = start(model)
            assert multiplies_right(layers[DOWN])

        (warning,) = logged["WARNING"]
        assert re.search(r"k384-n192.*wrong by.*take over 2 layers.*--gemlite-kernels", warning)
        assert "Kernels: 6 int4, 2 gemlite." in logged["INFO"][0]
        assert key != sound_key, "A graph that was compiled for the int4 kernel must not be reused."
        config = get_current_vllm_config()
        for _ in "as started", "reloaded":
            assert not runs_int4(layers[DOWN])
            assert torch.equal(weight_of(layers[DOWN]), before)
            get_model_loader(config.load_config).reload_model(config, config.model_config, model)


def test_if_gemlites_kernels_are_wrong_too_the_start_fails_and_names_the_layer(tmp_path):
    write_llama(tmp_path / "model", gptq(4, 64, True), torch.float16)
    real = gemlite_launch.multiply
    with (
        loaded(tmp_path / "model", linear_backend="gemlite", gemlite_autotune="off") as model,
        checking_down_proj_only(),
        mock.patch.object(launch, "multiply", losing_a_part_of_k),
        mock.patch.object(gemlite_launch, "multiply", lambda *args: real(*args) * 1.2),
        pytest.raises(
            ValueError, match=r"layers\.0\.mlp\.down_proj: the int4 .* gemlite's are wrong"
        ),
    ):
        start(model)


def test_a_reload_that_the_int4_kernel_cannot_hold_is_refused(tmp_path):
    write_llama(tmp_path / "model", gptq(4, 64, True), torch.float16)
    write_llama(tmp_path / "wide", gptq(4, 64, True), torch.float16, widen_the_scales_of_down_proj)
    with loaded(tmp_path / "model", linear_backend="gemlite") as model:
        (tmp_path / "wide" / "model.safetensors").replace(tmp_path / "model" / "model.safetensors")
        config = get_current_vllm_config()
        with pytest.raises(ValueError, match=f"{DOWN}: its new scales are too large"):
            get_model_loader(config.load_config).reload_model(config, config.model_config, model)


def test_tuning_ends_before_api_servers_give_up_and_the_next_start_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    with loaded(folder_of("gptqmodel-w2-asym"), gemlite_autotune="max") as model:
        get_current_vllm_config().parallel_config._api_process_count = 2
        monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "0")
        logged, _ = start(model)
        assert re.search("stopped tuning early.*READY_TIMEOUT_S", logged["WARNING"][0])
        assert " 0 benchmarks" in logged["INFO"][-1]
        assert multiplies_right(gemlite_layers(model)["model.layers.0.mlp.down_proj"])

        monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "1000000")
        logged, _ = start(model)
        assert not logged["WARNING"]
        saved = list((tmp_path / "gemlite").rglob("*.json"))
        assert logged["INFO"][-1].endswith(f"Tiles: {len(saved)} tuned.")


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, None),
        ({"tensor_parallel_size": 2}, None),
        ({"_api_process_count": 2}, 3600),
        ({"data_parallel_index": 1}, 3600),
        ({"data_parallel_size": 2}, 600),
        ({"data_parallel_size": 2, "distributed_timeout_seconds": 7200}, 3600),
    ],
)
def test_tuning_has_a_limit_only_where_something_waits_by_the_clock(fields, seconds, monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "3600")
    parallel = ParallelConfig()
    vars(parallel).update(fields)
    limit = time_limit.shortest(parallel)
    assert (limit and limit.seconds) == seconds
