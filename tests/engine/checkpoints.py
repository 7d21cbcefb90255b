"""Small Llamas on disk, and their twins in Transformers: float32, with the weights dequantized."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 256
LORA_RANK = 8


def llama():
    """It has biases, two ranks can share it, and gemlite's tiles do not divide its widths."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        attention_bias=True,
        mlp_bias=True,
        max_position_embeddings=256,
        initializer_range=0.1,
        architectures=["LlamaForCausalLM"],
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(std=0.3)
    return model


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def write_llama(folder, scheme, dtype, damage=lambda tensors: None):
    """With no scheme, the checkpoint is 16-bit."""
    model, tensors = llama(), {}
    for name, parameter in model.named_parameters():
        if scheme and name.endswith("_proj.weight"):
            stored, weight = scheme.write(*parameter.shape, dtype)
            tensors |= {name.removesuffix("weight") + key: each for key, each in stored.items()}
        else:
            weight = tensors[name] = parameter.to(dtype)
        parameter.copy_(weight)
    damage(tensors)
    folder.mkdir()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"dtype": str(dtype).removeprefix("torch.")}
    config |= {"quantization_config": scheme.config} if scheme and scheme.config else {}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def write_lora(folder, model):
    """Save an adapter for every projection, and return the model with it merged in."""
    merged, tensors = llama(), {}
    merged.load_state_dict(model.state_dict())
    for name, module in projections(merged).items():
        down = (torch.randn(LORA_RANK, module.in_features) / 10).bfloat16()
        up = (torch.randn(module.out_features, LORA_RANK) / 10).bfloat16()
        module.weight += up.float() @ down.float()
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in projections(merged)})
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    return merged


def assert_logprobs(model, tokens, logprobs, dtype):
    """`logprobs` are those of each token but the first. Near ties flip tokens, so compare these."""
    tokens = torch.tensor(tokens)
    expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert expected.std() > 1, "A flat distribution would hide a wrong kernel."
    tolerance = {torch.float16: 0.02, torch.bfloat16: 0.15}[dtype]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=tolerance, rtol=0)


def write_parrot(folder, vocabulary=2048):
    """A chat model that repeats its last token, small enough for the interpreted GPU runner."""
    torch.manual_seed(0)
    words = ["<end>", "<unknown>", "<think>", "</think>"]
    words += [f"w{number}" for number in range(len(words), vocabulary)]
    ids = {word: number for number, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %} {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.3)
    model.save_pretrained(folder)
    return folder
