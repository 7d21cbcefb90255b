"""What is tried on a pretended card. Each trial loads a model through vLLM's real loader."""

import contextlib

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import layers
from loading import configure, gemlite_layers, join_one_rank, multiplies_right, weight_of
from pretend_cuda import instructions, kernels, mixtures
from schemes import SCHEMES
from vllm_gemlite.layers import decisions

ROUTES = torch.tensor([[0, 1], [2, 3], [1, 2]], dtype=torch.int32)


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


class Bench:
    def __init__(self, folder):
        self.folder, self.references, self.libraries = folder, {}, kernels.install()
        instructions.install()
        init_workspace_manager(torch.device("cpu"))

    def model(self, shape):
        if shape not in self.references:
            self.references[shape] = mixtures.write(self.folder / shape, shape)
        return self.folder / shape

    @contextlib.contextmanager
    def loaded(self, folder, **options):
        config = configure(folder, enforce_eager=True, attention_backend="TRITON_ATTN", **options)
        config.device_config.device = torch.device("cpu")
        with set_current_vllm_config(config), layers.without_warm_up(), torch.no_grad():
            join_one_rank()
            model = get_model(vllm_config=config)
            with set_forward_context(None, config):
                yield model

    def experts(self, preset, dtype, shape):
        """The format and kernel, the error, and how far garbage in other rows moves the first."""
        with self.loaded(self.model(shape), quantization=preset, dtype=dtype) as model:
            (layer,) = (module for module in model.modules() if isinstance(module, RoutedExperts))
            decision = decisions.find(layer)
            assert decision.experts, decision.reason
            hidden = layer.moe_config.hidden_dim_unpadded
            torch.manual_seed(0)
            x, shares = torch.randn(3, hidden).to(layer.params_dtype), torch.rand(3, 2) + 0.5

            def run(x):
                padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - hidden))
                routing = shares[: len(x)], ROUTES[: len(x)]
                return layer.quant_method.apply(layer, padded, *routing, None, None)[:, :hidden]

            expected = self.references[shape](x.float(), ROUTES.long(), shares)
            actual, garbage = run(x).float(), x.clone()
            garbage[1], garbage[2, 5] = 6e4, torch.nan
            errors = relative_error(actual, expected), relative_error(run(x[:1]), expected[:1])
            return decision.experts._asdict() | {
                "error": max(errors),
                "moved": relative_error(run(garbage)[0], actual[0]),
            }

    def dense(self, preset, dtype):
        """For one layer: its format, what that lost, and whether it multiplies right."""
        folder, name = self.model("biased"), "model.layers.0.attn.o_proj"
        options = {"quantization_config": {"ignore": ["*.experts"]}, "moe_backend": "triton"}
        with self.loaded(folder, quantization=preset, dtype=dtype, **options) as model:
            layer = gemlite_layers(model)[name]
            tensors = load_file(folder / "model.safetensors")
            original = tensors["model.layers.0.self_attn.o_proj.weight"].float()
            is_blackwell = torch.cuda.get_device_capability() >= (10, 0)
            return {
                "format": decisions.kernel_of(layer).format.name,
                "loss": relative_error(weight_of(layer), original),
                "right": bool(multiplies_right(layer, on_blackwell=is_blackwell)),
            }

    def checkpoint(self, scheme, backend):
        """For a layer of a quantized checkpoint: our format or vLLM's kernel, and our reason."""
        config = configure(self.model("wide"), linear_backend=backend)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            join_one_rank()
            layer = layers.down(layers.quantization(SCHEMES[scheme].config))
        decision = decisions.find(layer)
        return {
            "runs": layers.taken_as(layer) or layers.kernel_of(layer),
            "reason": decision and decision.reason,
        }
