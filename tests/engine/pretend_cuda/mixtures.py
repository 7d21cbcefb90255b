"""Tiny mixtures of experts whose weights every format holds almost exactly.

So what is left of an error is the activations' rounding, and a misplaced scale stands out.
"""

import torch

import tiny_models

SHAPES = {  # The model, its hidden size and an expert's width.
    "wide": ("qwen3_moe", 256, 256),
    "one group of 128": ("qwen3_moe", 256, 128),
    "one group of 64": ("qwen3_moe", 256, 64),
    "one group of 32": ("qwen3_moe", 256, 32),
    "padded": ("qwen3_moe", 128, 96),
    "no group": ("qwen3_moe", 128, 48),
    "biased": ("gpt_oss", 256, 128),
    "biased and padded": ("gpt_oss", 128, 96),
    "biased as gpt-oss": ("gpt_oss", 192, 192),  # 64 divides its 2,880, and 128 does not.
    "no gate": ("nemotron_h", 128, 96),
}


def exact_matrix(shape):
    """Outputs by inputs: -1, 0 or 2, times a power of two for each run of 128 inputs."""
    *rows, k = shape
    values = torch.tensor([-1.0, -1, 0, 2])[torch.randint(4, shape)]
    values[..., ::16], values[..., 1::16] = 2, -1
    steps = torch.randint(-6, -3, (*rows, -(-k // 128))).exp2()
    return values * steps.repeat_interleave(128, -1)[..., :k]


def write(folder, shape):
    """Returns Transformers' module for the experts, in float32."""
    kind, hidden, width = SHAPES[shape]
    sizes = {"hidden_size": hidden, "intermediate_size": width, "moe_intermediate_size": width}
    model = tiny_models.write(folder, kind, **sizes)
    tiny_models.register([type(model).__name__])
    (experts,) = (module for name, module in model.named_modules() if name.endswith(".experts"))
    for weight in experts.parameters():
        if weight.dim() == 3:
            stack = weight.mT if kind == "gpt_oss" else weight
            stack.copy_(exact_matrix(stack.shape))
    model.save_pretrained(folder)
    return experts.float()
