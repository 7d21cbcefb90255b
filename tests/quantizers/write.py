"""Have each quantizer write its checkpoints, and record what its own runtime computes from them.

usage: write.py [NAME...]        `make checkpoints` installs the quantizers and runs this.

The models are tiny and random. Nothing here imports vLLM or our overlay.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).resolve().with_name("checkpoints")
RECORDED = FOLDER.with_name("recorded")
VOCABULARY = 96
"""vLLM pads this to 128, so that a quantized lm_head has rows to fill."""
TOKENS = [(37 * place + 11) % (VOCABULARY - 3) + 3 for place in range(12)]
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
DENSE = transformers.Qwen3Config(**SHAPE)
WHOLE_BLOCKS = transformers.Qwen3Config(**SHAPE | {"num_key_value_heads": 4})
MOE = transformers.Qwen3MoeConfig(
    **SHAPE, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2
)


def write_original(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    words = ["<end>", "<pad>", "<unknown>", *(f"w{number}" for number in range(3, VOCABULARY))]
    ids = {word: number for number, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, eos_token="<end>", pad_token="<pad>"
    ).save_pretrained(folder)


def calibration():
    return torch.randint(3, VOCABULARY, (16, 32), generator=torch.Generator().manual_seed(1))


def masked_calibration():
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in calibration()]


def read_by_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def llmcompressor(source, target, scheme, gptq=False, ignore=("lm_head", "re:.*mlp.gate$")):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    modifier = GPTQModifier if gptq else QuantizationModifier
    oneshot(
        model=source,
        dataset=torch.utils.data.DataLoader(masked_calibration()),
        recipe=modifier(targets="Linear", scheme=scheme, ignore=list(ignore)),
        output_dir=target,
    )
    # `dequantize`, like `run_compressed=False`, also leaves the activations in 16 bits.
    reading = transformers.CompressedTensorsConfig(dequantize="A16" in scheme)
    model = read_by_transformers(target, quantization_config=reading)
    if not reading.dequantize:
        model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)  # Transformers refuses this for a quantized model.


def auto_round(source, target, **settings):
    from auto_round import AutoRound

    samples = calibration()
    rounder = AutoRound(
        source,
        dataset=list(samples[:, None]),
        nsamples=len(samples),
        seqlen=samples.shape[1],
        iters=2,
        device_map="cpu",
        enable_torch_compile=False,
        **settings,
    )
    _, written = rounder.quantize_and_save("written", format="auto_round")
    shutil.move(written, target)
    return read_by_transformers(
        target, quantization_config=transformers.AutoRoundConfig(backend="torch")
    )


def gptqmodel(source, target, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # It needs two, and takes half of the cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", desc_act=False, offload_to_disk=False, **settings)
    model = GPTQModel.load(source, config)
    model.quantize(masked_calibration(), backend=BACKEND.TORCH)
    model.save(target)
    return GPTQModel.load(target, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model


def autoawq(source, target, **settings):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm

    gemm.TRITON_AVAILABLE = False  # It would take Triton for a sign of a GPU.
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, settings, calib_data=calibration().tolist(), max_calib_seq_len=32)
    model.save_quantized(target)
    return model.model


MIXED = {"down_proj": {"bits": 8, "group_size": 64}, "o_proj": {"bits": 16}, "lm_head": {"bits": 4}}
CHECKPOINTS = {
    "llmcompressor-w4a16": (DENSE, {"scheme": "W4A16", "gptq": True}),
    "llmcompressor-w4a16-asym-lm-head": (DENSE, {"scheme": "W4A16_ASYM", "ignore": ()}),
    "llmcompressor-w4a16-moe": (MOE, {"scheme": "W4A16"}),
    "llmcompressor-int8": (DENSE, {"scheme": "W8A8"}),
    "llmcompressor-fp8-lm-head": (DENSE, {"scheme": "FP8_DYNAMIC", "ignore": ()}),
    "llmcompressor-fp8-block": (WHOLE_BLOCKS, {"scheme": "FP8_BLOCK"}),
    "llmcompressor-mxfp8": (DENSE, {"scheme": "MXFP8"}),
    "llmcompressor-mxfp4": (DENSE, {"scheme": "MXFP4"}),
    "llmcompressor-nvfp4": (DENSE, {"scheme": "NVFP4"}),
    "llmcompressor-nvfp4a16": (DENSE, {"scheme": "NVFP4A16"}),
    "auto-round-w4-g16": (DENSE, {"bits": 4, "group_size": 16}),
    "auto-round-w4-asym": (DENSE, {"bits": 4, "group_size": 32, "sym": False}),
    "auto-round-w2-mixed-lm-head": (DENSE, {"bits": 2, "group_size": 32, "layer_config": MIXED}),
    "auto-round-w2-asym": (DENSE, {"bits": 2, "group_size": 16, "sym": False}),
    "auto-round-mxfp8": (DENSE, {"scheme": "MXFP8"}),
    "gptqmodel-w4-lm-head": (DENSE, {"bits": 4, "group_size": 64, "lm_head": True}),
    "gptqmodel-w2-asym": (DENSE, {"bits": 2, "group_size": 32, "sym": False}),
    "gptqmodel-w8-asym-v2": (
        DENSE,
        {"bits": 8, "group_size": 128, "sym": False, "format": "gptq_v2"},
    ),
    "autoawq-w4": (DENSE, {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
}
WRITERS = {
    "llmcompressor": llmcompressor,
    "auto-round": auto_round,
    "gptqmodel": gptqmodel,
    "autoawq": autoawq,
}


@torch.no_grad()
def record(model):
    """The logprobs of `TOKENS`, and for each linear layer an input and its output.

    The input is that for the last two tokens, and a row of signs. Quantizers choose an MX scale
    in different ways, and every way leaves signs exact.
    """
    tokens, inputs = torch.tensor(TOKENS), {}
    names = {
        module: name
        for name, module in model.named_modules()
        if name.endswith(("_proj", "lm_head")) and ".experts." not in name
    }
    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(inputs.__setitem__))
        logprobs = model.eval()(tokens[None]).logits[0, :-1].float().log_softmax(-1)
    recorded = {"tokens": tokens, "logprobs": logprobs.gather(1, tokens[1:, None])[:, 0]}
    for module, name in names.items():
        x = inputs[module][0][0, -2:]
        x = x.half().to(x.dtype)  # The engine must get the very same numbers.
        x = recorded[f"{name}.input"] = torch.cat([x, x[:1].sign()])
        recorded[f"{name}.output"] = module(x[None])[0]
    return recorded


def write(writer, name):
    config, settings = CHECKPOINTS[name]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_original(config, "original")
        recorded = record(writer("./original", "./quantized", **settings))
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / name).mkdir(parents=True)
        for pattern in "config.json", "*.safetensors", "*.index.json":
            for path in Path("quantized").glob(pattern):
                shutil.copyfile(path, FOLDER / name / path.name)
        RECORDED.mkdir(exist_ok=True)
        save_file(recorded, RECORDED / f"{name}.safetensors")


def write_each(writer, names):
    for name in names:
        write(writer, name)


def main(names):
    if unknown := set(names) - set(CHECKPOINTS):
        sys.exit(f"Unknown: {', '.join(unknown)}. There are {', '.join(CHECKPOINTS)}.")
    failed = []
    for prefix, writer in WRITERS.items():
        # The quantizers patch Transformers and torch, so each gets a process of its own.
        own = [name for name in names if name.startswith(prefix)]
        process = multiprocessing.get_context("fork").Process(target=write_each, args=(writer, own))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(prefix)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHECKPOINTS))
