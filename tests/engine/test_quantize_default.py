"""`quantize` with no preset: four bits that are fitted to a text, and that every program reads."""

import json
import os
import re
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny_models
from loading import gemlite_layers, loaded, multiplies_right, weight_of
from matrix import long, sample
from test_quantize import assert_same, served
from vllm_gemlite import __main__
from vllm_gemlite.backend import summary
from vllm_gemlite.calibration import loss, sequential, texts
from vllm_gemlite.export import pipeline, source
from vllm_gemlite.export.options import Options
from vllm_gemlite.formats import dequantizing, feedback
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods import names

EVERYONE = "Read by: this wheel, stock vLLM, Transformers 5."
FIRST = "model.layers.0"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def folder_of(kind):
        folder = root / kind
        if not folder.exists():
            write = tiny_models.write
            if kind in tiny_models.MULTIMODAL:
                write = tiny_models.write_multimodal
            tiny_models.register([type(write(folder, kind)).__name__])
            tiny_models.make_lifelike(folder)
        return folder

    return folder_of


@pytest.fixture(autouse=True)
def less_text(monkeypatch):
    monkeypatch.setattr(sequential, "ROWS", 8)
    monkeypatch.setattr(loss, "ROWS", 2)


def quantize(model, out, preset=names.INT4, **options):
    return pipeline.run(Options(str(model), preset, out, **options))


def kl_in(report):
    return float(re.search(r"KL divergence (\S+) ", report)[1])


def logits(folder, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return torch.nn.Module.__call__(model, input_ids=rows).logits


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", long("mixtral"), long("phi3")])
def test_everyone_reads_the_same_numbers_and_the_loss_is_the_one_stated(original, tmp_path, kind):
    out = tmp_path / "out"
    report = quantize(original(kind), out)
    assert EVERYONE in report
    assert re.search(r"take 4\.5\d bits a weight", report)
    assert "Calibrated on 2,048 tokens." in report
    assert not re.search("Searched alone|Left for load time|WARNING", report)
    assert not list(out.glob(".*"))
    scales = [
        tensor for name, tensor in load_file(out / "model.safetensors").items() if "_scale" in name
    ]
    assert all(scale.min() < 0 < scale.max() for scale in scales)

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    rows = texts.rows(texts.read(texts.CHECK), tokenizer, loss.ROWS, loss.LENGTH)
    theirs = loss.between(logits(original(kind), rows), logits(out, rows))
    assert kl_in(report) == pytest.approx(theirs.kl, rel=0.05)

    tensors = load_file(out / "model.safetensors")
    module = f"{FIRST}.self_attn.o_proj"
    stored = {key: tensors[f"{module}.{key}"] for key in ("weight_packed", "weight_scale")}
    expected = dequantizing.dequantize(stored, FORMATS["uint4.a16"]).double()
    stock = {"quantization": "compressed-tensors", "linear_backend": "gemlite"}
    for options in {}, stock:
        with loaded(out, **options) as model:
            layer = gemlite_layers(model)[module]
            assert re.search(r"Kernels: \d int4", summary.line(list(model.modules())))
            assert torch.equal(weight_of(layer).cpu(), expected)
            assert multiplies_right(layer)
    ours, vllms = served(out), served(out, **stock)
    assert_same(
        *({name: (None, its[name][1]) for name in ours if ours[name][0]} for its in (ours, vllms))
    )


@pytest.mark.parametrize(
    "kind",
    sample(
        [
            *("qwen3", "gpt2", "gpt_neox", "phi3", "mixtral", "granitemoe", "qwen2_moe"),
            *("deepseek_v3", "nemotron_h", "gemma3", "qwen2_5_vl", "qwen3_vl_moe"),
        ],
        *("gpt2", "granitemoe"),
    ),
)
def test_it_reaches_every_matrix_and_loses_far_less_than_hqq(original, tmp_path, kind):
    report = quantize(original(kind), tmp_path / "out")
    assert not re.search("Searched alone|Left for load time", report)
    assert "stock vLLM" in re.search("Read by: .*", report)[0]
    assert kl_in(report) < 0.6 * kl_in(quantize(original(kind), tmp_path / "hqq", "a16w4_int4_hqq"))


def test_an_expert_that_the_text_never_reaches_is_searched_alone(original, tmp_path):
    (tmp_path / "text").write_text("ab")
    tiny_models.write(tmp_path / "model", "qwen3_moe", num_experts=8)
    tiny_models.make_lifelike(tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "out", calibration=tmp_path / "text")
    assert re.search(r"Searched alone.*experts.* the text never reached them", report)
    old, new = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "out"))
    for name, weight in old.items():
        if "_proj" in name:
            stored = {
                key: new[name.replace("weight", key)] for key in ("weight_packed", "weight_scale")
            }
            error = dequantizing.dequantize(stored, FORMATS["uint4.a16"]) - weight
            assert error.norm() < 0.13 * weight.float().norm(), name


def test_a_model_that_cannot_be_run_is_searched_alone_and_says_so(original, tmp_path):
    ignored = shutil.ignore_patterns("tokenizer*")
    model = shutil.copytree(original("qwen3"), tmp_path / "model", ignore=ignored)
    report = quantize(model, tmp_path / "out")
    assert re.search(r"Searched alone, .* and 6 more: it has no tokenizer", report)
    assert "Loss: not measured, since it has no tokenizer" in report
    assert EVERYONE in report
    with pytest.raises(ValueError, match="Cannot use --calibration: it has no tokenizer"):
        quantize(model, tmp_path / "other", calibration=texts.CHECK)


def test_running_out_of_memory_is_an_error_and_no_worse_result(original, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(feedback, "quantize", fail)
    with pytest.raises(ValueError, match="does not fit the memory of"):
        quantize(original("qwen3"), tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_targets_take_another_group_or_preset(original, tmp_path):
    targets = {"*.down_proj": "A16W8_INT8", "*.o_proj": "A16W4_INT4:128", "lm_head": "A16W4_INT4"}
    report = quantize(original("qwen3"), tmp_path / "out", quantization_config={"targets": targets})
    assert "Searched alone" not in report
    assert EVERYONE in report
    tensors = load_file(tmp_path / "out/model.safetensors")
    groups = {name.split(".")[-2]: len(it.T) for name, it in tensors.items() if "_scale" in name}
    assert (groups["o_proj"], groups["lm_head"], groups["down_proj"]) == (2, 4, 1)


def test_a_users_text_changes_the_result_and_how_it_was_saved_does_not(original, tmp_path):
    lines = [json.dumps({"text": "Grüße aus Köln. " * 40}, ensure_ascii=False)]
    lines += ["", json.dumps({"messages": [{"role": "user", "content": "Wo? " * 90}]})]
    (tmp_path / "clean.jsonl").write_text("\n".join(lines))
    (tmp_path / "saved.JSONL").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    assert texts.read(tmp_path / "saved.JSONL") == texts.read(tmp_path / "clean.jsonl")
    (tmp_path / "saved.txt").write_text("Grüße\r\naus Köln. \r\n\r\n", "utf-8-sig")
    assert texts.read(tmp_path / "saved.txt") == ["Grüße\naus Köln."]
    results = []
    for name, text in ("own", tmp_path / "saved.JSONL"), ("shipped", None):
        quantize(original("qwen3"), tmp_path / name, calibration=text, measure=False)
        results.append((tmp_path / name / "model.safetensors").read_bytes())
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", b"\xff\xfea\x00", "as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', r"a\.jsonl:2 is not JSON"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', r"a\.jsonl:1 needs `text`"),
    ],
)
def test_a_bad_text_is_refused_before_the_model_is_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        quantize("no/such-model", tmp_path / "out", calibration=tmp_path / name)


def test_two_bits_get_a_warning_and_the_card_tells_all(original, tmp_path, monkeypatch):
    model = shutil.copytree(original("qwen3"), tmp_path / "0123abc")
    card = "---\r\nlicense: mit\r\nbase_model: its/parent\r\n---\r\n# Größe\r\n"
    (model / "README.md").write_text(card, "utf-8-sig")
    monkeypatch.setattr(source, "download", lambda *_: model)
    monkeypatch.setattr(loss, "RUINOUS_KL", 0.1)  # One random block has little to lose.
    report = quantize("some/model", tmp_path / "out", names.INT2)
    assert "WARNING: this has ruined the model." in report
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {
        "license": "mit",
        "base_model": "some/model",
        "base_model_relation": "quantized",
    }
    assert "`some/model` at revision `0123abc` with the preset `A16W2_INT2_HQQ`" in card.text
    assert all(line in card.text for line in report.splitlines()[1:])
    assert card.text.endswith("# Größe\n")
    assert "WARNING" not in quantize(model, tmp_path / "local", "a16w8_int8")
    assert str(tmp_path) not in (tmp_path / "local/README.md").read_text()


def test_the_help_describes_each_preset_with_the_best_first(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "quantize", "--help"])
    with pytest.raises(SystemExit, match="0"):
        __main__.main()
    listed = re.findall(r"(?m)^  ([A-Z0-9]+_\w+) +\w.*", capsys.readouterr().out)
    assert sorted(listed) == sorted(map(str.upper, names.PRESETS))
    assert (listed[0], listed[-1]) == ("A16W4_INT4", "A16W2_INT2_HQQ")
