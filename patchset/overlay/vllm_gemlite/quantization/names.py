"""The methods' names. This imports nothing, since vLLM asks for them early."""

HQQ = "hqq"
GPTQ = "gemlite_gptq"

PRESETS = {  # The format, and its group size if it has a choice.
    "a16w2_int2_hqq": ("uint2.a16", 32),
    "a16w4_int4_hqq": ("uint4.a16", 64),
    "a16w8_int8": ("int8.a16", -1),
    "a16w8_fp8": ("fp8.a16", -1),
    "a8w8_int8_dynamic": ("int8.int8", -1),
    "a8w8_fp8_dynamic": ("fp8.fp8", -1),
    "a8w8_fp8_dynamic_block": ("fp8_block.fp8_block", -1),
    "mxfp8_dynamic": ("mxfp8.mxfp8", -1),
    "mxfp4_weightonly": ("mxfp4.a16", -1),
    "a8w4_mxfp_dynamic": ("mxfp4.fp8", -1),
    "mxfp4_dynamic": ("mxfp4.mxfp4", -1),
    "nvfp4_weightonly": ("nvfp4.a16", -1),
    "nvfp4_dynamic": ("nvfp4.nvfp4", -1),
}


class NeedsGemLite:
    """Marks a quantization config whose layers only we can run, so that it needs no flag."""
