"""The adapters for the first release's patches, with today's other patch lines switched off."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
from vllm.model_executor.model_loader import utils
from vllm_gemlite.engine.building import offering_gemlite
from vllm_gemlite.engine.startup import start_gemlite

import layers
from checkpoints import write_llama
from loading import gemlite_layers, loaded, multiplies_right
from low_bit import DEVICE
from schemes import SCHEMES
from vllm_gemlite.backend import startup

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def old_patches():
    resolve = offering_gemlite(linear.resolve_quant_method.__wrapped__)
    create = lambda layer: layer.quant_method.create_weights  # noqa: E731
    with (
        mock.patch.multiple(linear, resolve_quant_method=resolve, create_weights_for=create),
        mock.patch.object(utils, "check_loaded"),
        mock.patch.object(compressed_tensors, "mxfp4_activation_key", return_value=kMxfp4Dynamic),
        mock.patch.dict("vllm_gemlite._legacy.gemlite._built", clear=True),
    ):
        yield


@contextlib.contextmanager
def started(folder, damage=lambda tensors: None):
    write_llama(folder, SCHEMES["awq"], torch.float16, damage)
    with (
        loaded(folder, linear_backend="gemlite", gemlite_autotune="off") as model,
        mock.patch.object(startup.logger, "info") as info,
    ):
        start_gemlite(get_current_vllm_config(), torch.device(DEVICE))
        yield model, info.call_args_list[0].args[1]


def test_a_model_loads_and_the_line_counts_its_layers(tmp_path):
    with started(tmp_path / "model") as (model, line):
        assert line.startswith("gemlite took 8 of 8 layers (8 uint4.a16).")
        assert multiplies_right(gemlite_layers(model)[DOWN])


def test_a_missing_tensor_is_still_noticed(tmp_path):
    with (
        pytest.raises(ValueError, match=f"{DOWN}: the checkpoint has no qweight"),
        started(tmp_path / "model", lambda tensors: tensors.pop(f"{DOWN}.qweight")),
    ):
        pass


@pytest.mark.parametrize("name", ["ct-mxfp4", "ct-mxfp4-a16"])
def test_mxfp4_still_gets_the_checkpoints_activations(name):
    with layers.worker():
        layer = layers.down(layers.quantization(SCHEMES[name].config))
    assert layers.taken_as(layer) == SCHEMES[name].format
