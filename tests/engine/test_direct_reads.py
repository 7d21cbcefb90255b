"""A model that no table knows reads a layer's weight: it gets the true one, or a refusal.

The reader is this file. Its models are vLLM's own, with a read added to one of their steps.
"""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

import layers
import tiny_models
from loading import fused, gemlite_layers, loaded, multiplies_right, weight_of
from low_bit import DEVICE
from real_checkpoints import folder_of
from vllm_gemlite.export import pipeline
from vllm_gemlite.export.options import Options
from vllm_gemlite.layers import decisions

INT8 = "a16w8_int8"
UP = "model.layers.0.mlp.gate_up_proj"
EXPERTS = "model.layers.0.mlp.experts"
IGNORING = "Leave it in 16 bits with --quantization-config"
OTHER_CHECKPOINT = "Serve a checkpoint that has this layer in 16 bits"

READS = {
    "product": lambda layer, x: functional.linear(x, layer.weight),
    "method": lambda layer, x: x @ layer.weight.data.to(x.dtype).T,
    "operator": lambda layer, x: layer.weight @ x.T,
    "rows": lambda layer, x: layer.weight[:8],
    "list": lambda layer, x: torch.cat([x, layer.weight]),
    "custom op": lambda layer, x: torch.ops.aten.linear.default(x, layer.weight),
    "default": lambda layer, x: functional.linear(x, getattr(layer, "weight", None)),
    "cast": lambda layer, x: layer(x.to(layer.weight.dtype)),
    "buffer": lambda layer, x: torch.zeros(8, dtype=layer.weight.dtype),
}


def refused(name, way_out, error=ValueError):
    return pytest.raises(
        error, match=f"Cannot serve {name} quantized: .* reads its weight. {way_out}"
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    for kind in "qwen3", "qwen3_moe":
        tiny_models.register([type(tiny_models.write(folder / kind, kind)).__name__])
    return folder


@pytest.fixture(scope="module")
def true_weight(models):
    tensors = load_file(models / "qwen3/model.safetensors")
    return fused({name.removesuffix(".weight"): value for name, value in tensors.items()}, UP)


@pytest.fixture
def add_read(monkeypatch):
    """Have the model call `read(model)` before or after one of its methods."""

    def add(method, read, before=False):
        original = getattr(Qwen3ForCausalLM, method)

        def build(model, *, vllm_config, prefix=""):
            original(model, vllm_config=vllm_config, prefix=prefix)
            read(model)

        def load(model, weights):
            if before:
                read(model)
            names = original(model, weights)
            if not before:
                read(model)
            return names

        monkeypatch.setattr(Qwen3ForCausalLM, method, build if method == "__init__" else load)

    return add


@pytest.fixture
def layer():
    with layers.worker():
        layer = layers.down(layers.CONFIGS[INT8](), 128, 64)
        layers.load(layer, {"weight": torch.randn(64, 128)})
        yield layers.finish(layer)


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    torch._dynamo.reset()
    return lambda function: torch.compile(function, backend="eager", fullgraph=True)


@pytest.mark.parametrize("read", READS)
def test_a_read_in_forward_is_refused_with_and_without_torch_compile(layer, compiled, read):
    x = torch.randn(4, 128, device=DEVICE)
    with refused(layers.DOWN, IGNORING):
        READS[read](layer, x)
    with refused(layers.DOWN, IGNORING, torch._dynamo.exc.TorchDynamoException):
        compiled(READS[read])(layer, x)


def test_so_is_handing_the_weight_to_triton_or_to_another_layer(layer):
    with refused(layers.DOWN, IGNORING):
        native_specialize_impl(BaseBackend, layer.weight, False, True, True)
    with refused(layers.DOWN, IGNORING):
        torch.nn.Linear(128, 64).weight = layer.weight


def test_a_model_may_ask_where_the_weight_is_and_whether_it_has_16_bits(layer, compiled):
    def forward(layer, x):
        weight = getattr(layer, "weight", None)
        if weight.dtype == torch.float16:
            return functional.linear(x, weight)
        return layer(x.to(weight.device))[0] + torch.ones(weight.shape[0], device=weight.device)

    x = torch.randn(4, 128, device=DEVICE)
    for function in forward, compiled(forward):
        assert torch.equal(function(layer, x), layer(x)[0] + 1)


@pytest.mark.parametrize("before", [True, False], ids=["before repacking", "after"])
def test_a_read_at_load_time_is_refused_and_the_way_out_works(
    models, true_weight, add_read, tmp_path, before
):
    copies = []
    add_read("load_weights", lambda it: copies.append(it.get_submodule(UP).weight * 1), before)
    with refused(UP, IGNORING) as refusal, loaded(models / "qwen3", quantization=INT8):
        pass
    with refused(UP, IGNORING):
        pipeline.run(Options(str(models / "qwen3"), INT8, tmp_path / "out"))
    assert not (tmp_path / "out").exists()

    option = json.loads(re.search("'({.*})'", str(refusal.value))[1])
    with loaded(models / "qwen3", quantization=INT8, quantization_config=option) as model:
        assert len(gemlite_layers(model)) == 3
        assert before or torch.equal(copies[-1].cpu(), true_weight)


def test_a_model_may_fill_the_weight_through_its_loader(models, true_weight, monkeypatch):
    original = Qwen3ForCausalLM.load_weights

    def load_weights(model, weights):
        tensors, weight = dict(weights), model.get_submodule(UP).weight
        for shard, part in enumerate(["gate_proj", "up_proj"]):
            matrix = tensors.pop(f"model.layers.0.mlp.{part}.weight")
            weight.weight_loader(weight, matrix.to(weight.dtype), shard)
        return original(model, tensors.items())

    monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", load_weights)
    with loaded(models / "qwen3", quantization=INT8) as model:
        error = weight_of(gemlite_layers(model)[UP]) - true_weight
        assert error.norm() < 0.01 * true_weight.float().norm()


def test_a_weight_that_the_model_keeps_as_it_is_built_stays_in_16_bits(
    models, true_weight, add_read, tmp_path
):
    def keep(model):
        weight = model.get_submodule(UP).weight
        model.kept = [weight, weight.data[8:].T]

    add_read("__init__", keep)
    report = pipeline.run(Options(str(models / "qwen3"), INT8, tmp_path / "out"))
    assert f"{UP}: the model reads its weight directly" in report
    for folder, preset in (models / "qwen3", INT8), (tmp_path / "out", None):
        with loaded(folder, quantization=preset) as model:
            assert len(gemlite_layers(model)) == 3
            assert "left in 16 bits" in decisions.find(model.get_submodule(UP)).reason
            assert torch.equal(model.kept[0].cpu(), true_weight)
            assert torch.equal(model.kept[1].cpu(), true_weight[8:].T)


def test_two_layers_that_share_a_weight_both_stay_in_16_bits(models, add_read):
    def share(model):
        model.twin = layers.down(get_current_vllm_config().quant_config, 128, 128)
        model.twin.weight = model.model.layers[0].self_attn.o_proj.weight

    add_read("__init__", share)
    with loaded(models / "qwen3", quantization=INT8) as model:
        assert len(gemlite_layers(model)) == 3
        assert model.twin.weight is model.model.layers[0].self_attn.o_proj.weight
        assert model.twin.weight.dtype == torch.bfloat16


def test_a_layer_that_quantize_stored_is_sealed_before_it_loads(models, add_read, tmp_path):
    pipeline.run(Options(str(models / "qwen3"), "a8w8_int8_dynamic", tmp_path / "out"))
    add_read("load_weights", lambda model: model.get_submodule(UP).weight.float())
    with refused(UP, OTHER_CHECKPOINT), loaded(tmp_path / "out"):
        pass


def test_a_checkpoints_8_bit_layer_stays_sealed_through_a_reload():
    with loaded(folder_of("llmcompressor-int8"), linear_backend="gemlite") as model:
        config, layer = get_current_vllm_config(), gemlite_layers(model)[UP]
        get_model_loader(config.load_config).reload_model(config, config.model_config, model)
        assert multiplies_right(layer)
        assert model.get_parameter(f"{UP}.weight").dtype == torch.int8
        with refused(UP, "Serve it without the gemlite backend"):
            layer.weight.float()


def test_a_checkpoints_packed_layer_has_no_weight_and_says_why(compiled):
    with loaded(folder_of("gptqmodel-w2-asym")) as model:
        layer = gemlite_layers(model)[UP]
    x = torch.randn(4, layer.input_size, device=DEVICE)

    def careful(layer, x):
        return x + (getattr(layer, "weight", None) is None)

    for function in careful, compiled(careful):
        assert torch.equal(function(layer, x), x + 1)
    with refused(UP, OTHER_CHECKPOINT, AttributeError):
        READS["product"](layer, x)
    with refused(UP, OTHER_CHECKPOINT, torch._dynamo.exc.TorchDynamoException):
        compiled(READS["product"])(layer, x)


def test_a_read_of_experts_is_refused_and_the_way_out_works(models):
    def read(model):
        experts = model.get_submodule(EXPERTS).routed_experts
        return experts.w13_weight[0].float(), experts.w2_weight[0].float()

    with (
        loaded(models / "qwen3_moe", quantization=INT8) as model,
        refused(EXPERTS, IGNORING) as refusal,
    ):
        read(model)
    option = json.loads(re.search("'({.*})'", str(refusal.value))[1])
    with loaded(models / "qwen3_moe", quantization=INT8, quantization_config=option) as model:
        assert [matrix.shape for matrix in read(model)] == [(256, 128), (128, 128)]
