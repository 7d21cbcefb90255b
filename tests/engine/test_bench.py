"""`python -m vllm_gemlite bench`. Nothing is timed: without a GPU, every time is a stand-in's."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers

import layers
from low_bit import DEVICE
from matrix import long
from schemes import SCHEMES
from vllm_gemlite.bench import backends, command, race, report, shapes
from vllm_gemlite.bench.race import Checked, Timing
from vllm_gemlite.bench.shapes import Scheme, Shape

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def saved(folder, config, **more):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | more))
    return str(folder)


@pytest.mark.parametrize("arguments", [long(["bench"]), ["bench", "no/such-model", "--json"]])
def test_with_no_gpu_it_says_so_and_exits_with_2(arguments):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "vllm_gemlite", *arguments], env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "no NVIDIA GPU" in done.stderr


def test_the_shapes_come_from_the_config_fused_as_vllm_fuses_them(tmp_path):
    found = shapes.read_model(saved(tmp_path, transformers.LlamaConfig(**LLAMA_8B)))
    assert found == (shapes.LLAMA_8B, Scheme())
    gpt2, _ = shapes.read_model(saved(tmp_path, transformers.GPT2Config()))
    assert [each[1:] for each in gpt2] == [(768, n, 12) for n in (2304, 768, 3072)] + [
        (3072, 768, 12)
    ]
    llava = transformers.LlavaConfig(text_config=transformers.LlamaConfig(**LLAMA_8B))
    assert shapes.read_model(saved(tmp_path, llava))[0] == shapes.LLAMA_8B
    mixtral, _ = shapes.read_model(saved(tmp_path, transformers.MixtralConfig()))
    assert mixtral == shapes.LLAMA_8B[:2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptq-v2-4-sym", (4, 32, True)),
        ("gptq-v1-8-asym", (8, -1, False)),
        ("awq", (4, 64, False)),
        ("ct-4-row-asym", (4, -1, False)),
        ("ct-int8-channel", (4, 128, True)),
        ("fp8", (4, 128, True)),
    ],
)
def test_a_checkpoints_own_integer_scheme_is_the_one_timed(tmp_path, name, expected):
    config = transformers.LlamaConfig(**TINY, dtype="float16")
    model = saved(tmp_path, config, quantization_config=SCHEMES[name].config)
    assert shapes.read_model(model)[1] == Scheme(torch.float16, *expected)


@pytest.mark.parametrize(
    "content", [None, "{", "{}", '{"model_type": "llama", "hidden_size": "x"}']
)
def test_a_model_that_cannot_be_read_is_named_and_exits_with_2(tmp_path, capsys, content):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert command.bench_on(torch.device(DEVICE), str(tmp_path), True, False) == 2
    out, err = capsys.readouterr()
    assert not out
    assert f"Cannot work out the layers of {tmp_path}" in err


@pytest.mark.parametrize("as_json", [True, long(False)])
def test_the_whole_command_on_vllms_real_layers(tmp_path, capsys, as_json):
    stated = SCHEMES["awq" if as_json else "ct-4"].config
    model = saved(tmp_path, transformers.LlamaConfig(**TINY), quantization_config=stated)
    contenders, real_race = backends.contenders(), command._race

    def race_as_on_cuda(*args):
        with backends.one_worker(torch.device(DEVICE)), layers.worker(torch.bfloat16):
            return real_race(*args)

    with (
        mock.patch.object(command, "_race", race_as_on_cuda),
        mock.patch.object(backends, "contenders", return_value=contenders),
    ):
        assert command.bench_on(torch.device(DEVICE), model, as_json, False) == 0
    out, err = capsys.readouterr()
    assert "Checking and timing: 100%" in err
    if not as_json:
        assert out.splitlines()[-1].startswith("Use --linear-backend ")
        assert "4 bits, groups of 128, symmetric, bfloat16" in out.splitlines()[0]
        return
    document = json.loads(out)
    assert [(each["k"], each["n"], each["layers"]) for each in document["layers"]] == [
        (128, 256, 4),
        (128, 128, 4),
    ]
    for kernel in report.OURS, report.GEMLITES_KERNELS:
        rows = [each["rows"] for each in document["totals"] if each["kernel"] == kernel]
        assert rows == [1, 4, 16, 64, 256, 2048]
    accounted = {each["kernel"] for each in document["totals"] + document["left_out"]}
    assert accounted == set(contenders)


def test_a_kernel_that_is_wrong_or_fails_is_left_out_and_stops_no_other():
    def dense(matrix, factor=1):
        weight = matrix.dequantized() * factor
        return lambda x: (x.float() @ weight.T).to(x.dtype)

    contenders = {"off": lambda m: dense(m, 1.05), "broken": lambda _: 1 / 0, "right": dense}
    both = [Shape("odd", 96, 8), Shape("fine", 128, 8)]
    results = list(race.run(contenders, both, Scheme(), torch.device(DEVICE), timed=False))
    assert [each.left_out for each in results] == [
        *["groups of 128 do not divide its 96 inputs"] * 3,
        *("wrong by 5% for 1 rows", "division by zero", None),
    ]


def timed(kernel, shape, few, many, prefill=None):
    times = {1: few, 4: few, 16: few, 64: many, 256: many, 2048: prefill or many}
    return Checked(kernel, shape, [Timing(kernel, "", r, times[r], 100) for r in race.BATCHES])


def test_totals_weigh_each_shape_by_its_layers():
    common, rare = Shape("common", 1, 1, 10), Shape("rare", 2, 2, 1)
    results = [timed("gemlite", common, 1, 5), timed("gemlite", rare, 10, 10)]
    results += [timed("marlin", common, 2, 6), timed("marlin", rare, 4, 6)]
    results += [timed("humming", rare, 1, 1), Checked("humming", common, [], "declines")]
    whole = report.totals(results)
    assert [(each.kernel, each.microseconds, each.ratio) for each in whole if each.rows == 1] == [
        ("gemlite", 20, 1.2),
        ("marlin", 24, 1),
    ]
    assert "1.20x" in report.table(whole)


@pytest.mark.parametrize(
    ("rivals", "expected"),
    [
        ({"marlin": (3, 5, 30)}, "gemlite: it is the fastest here, in decoding and in prefill."),
        (
            {"marlin": (3, 5, 16)},
            "gemlite for decoding. In prefill, marlin is the fastest: "
            "gemlite takes 1.25 times as long.",
        ),
        (
            {"marlin": (3, 3, 30)},
            "gemlite for decoding up to 16 tokens a step, and --linear-backend marlin for more. "
            "In prefill, gemlite is the fastest: marlin takes 1.50 times as long.",
        ),
        (
            {"marlin": (3, 3, 30), "machete": (9, 9, 10)},
            "gemlite for decoding up to 16 tokens a step, and --linear-backend marlin for more. "
            "In prefill, machete is the fastest: gemlite takes 2.00 times as long, "
            "and marlin takes 3.00 times as long.",
        ),
    ],
)
def test_the_verdict_speaks_of_decoding_and_of_prefill(rivals, expected):
    times = {"gemlite": (2, 4, 20)} | rivals
    results = [timed(kernel, Shape("only", 1, 1), *times[kernel]) for kernel in times]
    assert report.verdict(report.totals(results)) == f"Use --linear-backend {expected}"


def test_there_is_no_verdict_without_times():
    assert report.verdict([]).startswith("No backend runs")
