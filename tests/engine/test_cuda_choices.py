"""vLLM's real CUDA selection, weight processing and forward pass, on five pretended cards."""

import functools
import itertools
import json
import subprocess
import sys

import pytest
import torch

from matrix import sample
from pretend_cuda.cards import CARDS
from pretend_cuda.mixtures import SHAPES
from schemes import SCHEMES
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods.names import PRESETS

TYPES = "bfloat16", "float16"
TOLERANCES = {"a16": 0.015, "int8": 0.05, "fp8": 0.08, "fp8_block": 0.08}
"""By the type of the activations. A misplaced scale or a lost bias leaves over 0.15."""
LOSSES = {"uint2": 0.36, "uint4": 0.087, "int8": 0.007, "mxfp4": 0.117, "nvfp4": 0.095}
"""What each type of weight loses of normal values. The kinds of FP8 lose 0.026."""


def can_run(card, preset, dtype):
    needed = FORMATS[PRESETS[preset].setting.format].min_capability(getattr(torch, dtype))
    return CARDS[card].capability >= needed


SETTINGS = list(itertools.product(CARDS, PRESETS, TYPES))


@pytest.fixture(scope="module")
def run_on(request, tmp_path_factory, testbed):
    """A card takes a process of its own, which runs all the selected cases for it."""

    @functools.cache
    def run(card):
        cases = [case_of(item) for item in request.session.items if item.path == request.path]
        cases = [case[1:] for case in cases if case[0] == card]
        folder = tmp_path_factory.mktemp(card)
        (folder / "cases.json").write_text(json.dumps(cases))
        command = [sys.executable, "-m", "pretend_cuda", card, folder]
        done = subprocess.run(command, cwd=request.path.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return dict(zip(cases, json.loads((folder / "results.json").read_text()), strict=True))

    return run


def case_of(item):
    card, *arguments = item.callspec.params.values()
    return card, item.function.trial, *arguments


def trial(name):
    """Name the method of `pretend_cuda.trials.Bench` that gets the test's parameters."""

    def mark(test):
        test.trial = name
        return test

    return mark


@pytest.fixture
def result(request, run_on):
    card, *case = case_of(request.node)
    return run_on(card)[tuple(case)]


def usual_format(preset, dtype, shape):
    """As docs/guides/quantizing.md has it."""
    format = FORMATS[PRESETS[preset].setting.format]
    if format.name in ("int8.int8", "fp8.fp8", "fp8_block.fp8_block"):
        return format.name
    if format.weights == "mxfp4" and dtype == "bfloat16":
        return "mxfp4.a16"
    if shape == "no group":
        return "int8.a16"
    return "uint8.a16" if format.bits == 8 else "uint4.a16"


@trial("experts")
@pytest.mark.parametrize(
    ("card", "preset", "dtype", "shape"),
    sample(
        [(*setting, shape) for setting in SETTINGS if can_run(*setting) for shape in SHAPES],
        ("B200", "a16w4_int4_hqq", "float16", "one group of 64"),
        ("B200", "a16w8_int8", "bfloat16", "biased and padded"),
        ("B200", "a16w4_int4_hqq", "bfloat16", "no group"),
        ("B200", "a8w8_int8_dynamic", "float16", "biased"),
        ("B200", "a8w8_fp8_dynamic", "bfloat16", "biased"),
        ("B200", "a8w8_fp8_dynamic_block", "bfloat16", "biased as gpt-oss"),
        ("B200", "mxfp8_dynamic", "float16", "biased as gpt-oss"),
        ("B200", "a8w4_mxfp_dynamic", "bfloat16", "biased as gpt-oss"),
        ("B200", "mxfp4_weightonly", "float16", "wide"),
    ),
)
def test_experts_give_the_models_own_result_whatever_the_other_rows_hold(
    result, card, preset, dtype, shape
):
    assert "failure" not in result, result["failure"]
    assert result["format"] == usual_format(preset, dtype, shape)
    assert result["error"] < TOLERANCES[FORMATS[result["format"]].activations]
    assert result["moved"] == 0


@trial("dense")
@pytest.mark.parametrize(
    ("card", "preset", "dtype"), sample(SETTINGS, ("B200", "nvfp4_dynamic", "bfloat16"))
)
def test_a_dense_layer_gets_the_presets_format_or_the_card_is_named(result, card, preset, dtype):
    if not can_run(card, preset, dtype):
        assert f"and the {CARDS[card].name} has 8.0" in result["failure"]
        return
    assert "failure" not in result, result["failure"]
    format = FORMATS[PRESETS[preset].setting.format]
    assert result["format"] == format.name
    assert result["loss"] == pytest.approx(LOSSES.get(format.weights, 0.026), rel=0.15)
    assert result["right"]


@trial("checkpoint")
@pytest.mark.parametrize(
    ("card", "scheme", "backend"),
    sample(itertools.product(CARDS, SCHEMES, ["gemlite"]), ("B200", "fp8-block", "gemlite")),
)
def test_a_checkpoints_layer_is_ours_unless_the_card_is_too_old(result, card, scheme, backend):
    assert "failure" not in result, result["failure"]
    format = FORMATS[SCHEMES[scheme].format]
    if CARDS[card].capability >= format.min_capability(torch.bfloat16):
        assert result == {"runs": format.name, "reason": None}
    else:
        assert "Marlin" in result["runs"] or "Humming" in result["runs"]
        reason = "gemlite needs compute capability 8.9"
        if scheme == "ct-fp8-block":  # On such a card, vLLM itself asks for 16-bit activations.
            reason = "gemlite takes FP8 blocks only with FP8 activations"
        assert reason in result["reason"]


STOCKS_MXFP4 = {"auto": "FlashInferMxFp4LinearKernel", "marlin": "MarlinMxFp4LinearKernel"}


@trial("checkpoint")
@pytest.mark.parametrize(
    ("card", "scheme", "backend"),
    sample(
        itertools.product(["B200", "5090"], ["ct-mxfp4-a16"], STOCKS_MXFP4),
        ("B200", "ct-mxfp4-a16", "auto"),
    ),
)
def test_on_blackwell_stock_keeps_16_bit_activations_for_mxfp4_only_with_marlin(
    result, card, scheme, backend
):
    """`quantize` and its page say so."""
    assert result == {"runs": STOCKS_MXFP4[backend], "reason": None}
