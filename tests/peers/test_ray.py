"""Real Ray clusters: one with a tiny `ray.serve.llm` replica, and a long one with all the rest."""

import base64
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch
import transformers
import yaml
from PIL import Image
from vllm import __version__, envs

import isolated
import offline
from checkpoints import assert_logprobs, write_llama, write_lora, write_parrot
from pages import code_block
from peers import HERE, path_with, with_hqq
from ray_config import serve_run
from replies import ENDPOINTS, Reply, ask
from server import serve

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
HAS_ONE_GPU = torch.cuda.device_count() == 1
TEMPLATE = """{% for tool in tools or [] %}Tool: {{ tool.function | tojson }} {% endfor %}
{%- for message in messages %}{{ message.role }}:
{%- if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
OPTIONS = {
    "max_model_len": 256,
    "max_num_seqs": 2,
    "gemlite_autotune": "off",
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "limit_mm_per_prompt": {"image": 1},
}


def conversations():
    picture = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    hello = {"role": "user", "content": "Hello"}
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    tool = {"name": "weather", "description": "Today's", "parameters": {"type": "object"}}
    bodies = {
        "system": {"messages": [{"role": "system", "content": "Be brief."}, hello]},
        "turns": {"messages": [hello, {"role": "assistant", "content": "Hi"}, hello]},
        "tools": {
            "messages": [
                hello,
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "Rain"},
            ],
            "tools": [{"type": "function", "function": tool}],
        },
        "image": {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            ]
        },
    }
    shared = {"model": "smol", "max_tokens": 2, "temperature": 0, "return_token_ids": True}
    return {name: shared | body for name, body in bodies.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolVLM's processor and architecture, with few weights, since kernels are interpreted."""
    folder = tmp_path_factory.mktemp("vision")
    processor = transformers.AutoProcessor.from_pretrained(VISION, do_image_splitting=False)
    processor.chat_template = processor.tokenizer.chat_template = TEMPLATE
    processor.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(VISION)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config.vision_config.update(small | {"num_attention_heads": 1})
    config.text_config.update(small | {"num_attention_heads": 1, "num_key_value_heads": 1})
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def hqq(tmp_path_factory):
    """A checkpoint by the real hqq package, an adapter, and their twins in Transformers."""
    folder = tmp_path_factory.mktemp("hqq")
    model = write_llama(folder / "16-bit", None, torch.float16)
    with_hqq("checkpoints", folder / "16-bit", folder)
    for name, weight in torch.load(folder / "pickle-4.pt").items():
        model.get_submodule(name).weight.copy_(weight)
    adapted = write_lora(folder / "adapter", model)
    return SimpleNamespace(
        checkpoint=folder / "pickle-4", adapter=folder / "adapter", twins=[model, adapted]
    )


def visit_ray(folder, model, options, replicas, plan):
    """Run the page's command and the shipped configuration, on a loopback of their own."""
    (folder / "plan.json").write_text(json.dumps(plan))

    program = [sys.executable, HERE / "ray_visit.py", folder]
    program += serve_run(folder, model, options, replicas)[1:]
    env = os.environ | path_with("ray", "gemlite") | {"CPUS": "8", "RAY_DEDUP_LOGS": "0"}
    # Two cores start a dozen processes at once, and Ray would give up on the slowest.
    env |= {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "120" for check in ("READY", "HEALTH")}
    with (folder / "log").open("w") as file:
        command = [*isolated.LAUNCHER, "sh", HERE / "on_ray.sh", *program]
        status = subprocess.run(command, env=env, stdout=file, stderr=file, timeout=2400).returncode
    log = (folder / "log").read_text(errors="replace")
    assert status == 0, log[-8000:]
    return json.loads((folder / "seen.json").read_text()) | {"log": log}


@pytest.fixture(scope="module")
def short_visit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray-short")
    chat = conversations()["system"] | {"messages": [{"role": "user", "content": "w5 w9"}]}
    chats = {
        "system": chat,
        "streamed": chat | {"stream": True, "stream_options": {"include_usage": True}},
        "wrong name": chat | {"model": "smoll"},
        "wrong token": chat | {"logit_bias": {"999999": 1}},
    }
    options = offline.SMALL | {"gemlite_autotune": "off"}
    # Enough of another vLLM to be told apart, where the overlay cannot be imported.
    other = folder / "other"
    (other / "vllm").mkdir(parents=True)
    (other / "vllm/__init__.py").touch()
    (other / "vllm/_version.py").write_text("__version__ = '0.1.2'")
    (other / "vllm_gemlite.py").write_text("raise ImportError")
    plan = {"chats": chats, "chats after sleep": 1, "other vllm": str(other)}
    return visit_ray(folder, str(write_parrot(folder / "parrot")), options, 1, plan)


@pytest.fixture(scope="module")
def visit(model, hqq, tmp_path_factory):
    """Two workers of one engine, an actor, and two replicas that sleep and wake."""
    folder = tmp_path_factory.mktemp("ray")
    gemlite = {"quantization": "A16W8_INT8", "gemlite_autotune": "off"}
    plan = {"chats": conversations(), "actor": [str(write_parrot(folder / "parrot")), gemlite]}
    plan["chats after sleep"] = 8
    if not HAS_ONE_GPU:
        plan["two workers"] = [str(hqq.checkpoint), str(hqq.adapter), envs.VLLM_CACHE_ROOT]
    return visit_ray(folder, model, OPTIONS, 2, plan)


@pytest.fixture(scope="module")
def direct(model, tmp_path_factory):
    """The replies of `vllm serve`, which also shows --no-enable-timings at work."""
    folder = tmp_path_factory.mktemp("direct")
    options = OPTIONS | {"served_model_name": "smol", "quantization": "A16W4_INT4"}
    (folder / "options.yaml").write_text(yaml.safe_dump(options))
    with serve(folder, model, "--config", folder / "options.yaml", "--no-enable-timings") as server:
        url = f"{server.url}/v1/chat/completions"
        replies = {
            name: requests.post(url, json=body).json() for name, body in conversations().items()
        }
        server.model = "smol"
        replies["without timings"] = [
            ask(server, endpoint, "Hi", stream, tokens=2, timings_per_token=True)
            for endpoint in ENDPOINTS
            for stream in (False, True)
        ]
        return replies


def test_a_replica_answers_through_gemlites_kernels(short_visit):
    (reply,) = short_visit["chats"]["system"]["parts"]
    assert reply["choices"][0]["token_ids"] == [9, 9]
    assert re.search(r"gemlite took 4 of 4 layers \(4 uint4", short_visit["log"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("system", "Be brief"),
        ("turns", "assistant:Hi"),
        ("tools", "Today"),
        ("image", "<image>" * 64),
    ],
    ids=["system", "turns", "tools", "image"],
)
def test_the_prompt_and_the_answer_are_those_of_vllm_serve(model, direct, visit, name, mark):
    (reply,) = visit["chats"][name]["parts"]
    assert reply["prompt_token_ids"] == direct[name]["prompt_token_ids"]
    assert mark in transformers.AutoTokenizer.from_pretrained(model).decode(
        reply["prompt_token_ids"]
    )
    assert reply["choices"][0]["token_ids"] == direct[name]["choices"][0]["token_ids"]


@pytest.mark.parametrize("name", ["system", "streamed"])
def test_timings_arrive(short_visit, name):
    assert Reply(short_visit["chats"][name]["parts"]).check()["predicted_n"] == 2


@pytest.mark.long
def test_no_enable_timings_leaves_them_out(direct):
    replies = direct["without timings"]
    assert [(reply.usage[1], '"timings"' in reply.text) for reply in replies] == [(2, False)] * 8


@pytest.mark.long
def test_two_healthy_replicas_run_gemlites_kernels(visit):
    assert visit["replicas"] == 2
    assert len(re.findall(r"gemlite took \d+ of \d+ layers \(\d+ uint4", visit["log"])) == 2


@pytest.mark.long
def test_both_sleep_and_wake_and_answer_as_before(visit):
    assert visit["asleep"] == [[False, False], [True, True], [False, False]]
    before = visit["chats"]["system"]["parts"][0]["choices"]
    assert [reply["parts"][0]["choices"] for reply in visit["woken"]] == [before] * 8


def test_the_pages_lines_put_a_replica_to_sleep_and_wake_it(short_visit):
    assert short_visit["asleep"] == [[False], [True], [False]]
    assert [reply["status"] for reply in short_visit["woken"]] == [200]


def test_a_worker_is_refused_only_if_it_has_another_vllm(short_visit):
    same, other = short_visit["refusals"]
    assert same is None
    assert f"has vllm 0.1.2. The driver has vllm {__version__}." in other


def test_mistakes_are_named(short_visit):
    for name, status, cause in ("wrong name", 404, "smoll"), ("wrong token", 400, "999999"):
        assert short_visit["chats"][name]["status"] == status
        assert cause in json.dumps(short_visit["chats"][name]["parts"])


@pytest.mark.long
def test_llm_with_gemlite_streams_in_an_actor(visit):
    assert visit["actor"] == [[9], [9]]
    assert re.search(r"Generator.*gemlite took 4 of 4 layers \(4 int8", visit["log"])


@pytest.mark.skipif(HAS_ONE_GPU, reason="needs two GPUs, or none")
@pytest.mark.long
def test_two_workers_serve_an_hqq_checkpoint_with_lora(visit, hqq):
    log, result = visit["two workers"]
    for expected, answer in zip(hqq.twins, result["answers"], strict=True):
        assert_logprobs(expected, *answer, torch.float16)
    assert re.search(r"RayWorker.*gemlite took 8 of 8 layers \(8 uint4.a16\)", log)
    assert "quantization_config" not in json.loads((hqq.checkpoint / "config.json").read_text())


@pytest.mark.skipif(HAS_ONE_GPU, reason="needs two GPUs, or none")
@pytest.mark.long
def test_workers_find_gemlites_own_plugin_and_do_not_load_it(visit):
    log, _ = visit["two workers"]
    assert re.search(r"RayWorker.*- gemlite -> gemlite\.vllm\.backend:register", log)
    assert not re.search(
        "gemlite (enabled for|vLLM patch|plugin register)|Failed to load plugin", log
    )


def test_the_install_line_keeps_the_wheel_and_stops_the_extra_that_would_not(tmp_path):
    constrain, install = code_block("guides/ray.md", "python -c").splitlines()
    subprocess.run(constrain, shell=True, cwd=tmp_path, check=True)
    uv = Path(os.environ["PEERS"]).parent / "bin" / "uv"

    def dry_run(line):
        command = [uv, *shlex.split(line)[1:], "--dry-run", "--python", sys.executable]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    plan = dry_run(install)
    assert plan.returncode == 0, plan.stderr
    assert " + ray==" in plan.stderr
    assert "vllm==" not in plan.stderr
    refused = dry_run(install.replace("serve,data", "llm"))
    assert refused.returncode != 0
    assert "+gemlite" in refused.stderr
