"""`timings` on transcriptions and translations, from a real Whisper."""

import io
import random
import time
import wave

import pytest
import requests

from peers import path_with
from replies import Reply, read
from server import UNIPROC, serve

pytestmark = pytest.mark.long  # A server for one optional route.

RATE = 16000
PROMPT_TOKENS = 4
"""Whisper's decoder starts from these: the start, the language, the task, and no timestamps."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ["--dtype", "float32", "--max-num-seqs", "2", "--max-num-batched-tokens", "4096"]
    options += ["--distributed-executor-backend", UNIPROC]
    folder = tmp_path_factory.mktemp("whisper")
    with serve(folder, "openai/whisper-tiny", *options, env=path_with("routes")) as running:
        yield running


def noise(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, RATE, 0, "NONE", ""))
        audio.writeframes(random.Random(seconds).randbytes(2 * RATE * seconds))
    return "noise.wav", file.getvalue()


def post(server, route, seconds, **options):
    form = {"language": "en", "temperature": 0, "max_completion_tokens": 1} | options
    reply = requests.post(f"{server.url}/v1/audio/{route}", form, files={"file": noise(seconds)})
    return read(reply)


def test_the_openai_client_gets_them_with_a_transcription(server):
    started = time.monotonic()
    with server.client as client:
        reply = client.audio.transcriptions.create(
            model=server.model,
            file=noise(1),
            language="en",
            extra_body={"max_completion_tokens": 2},
        )
    timings = Reply([reply.to_dict()]).timings
    assert (timings["prompt_n"], timings["predicted_n"]) == (PROMPT_TOKENS, 2)
    assert 0 < timings["prompt_ms"] + timings["predicted_ms"] < 1000 * (time.monotonic() - started)


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("translations", {}),
        ("transcriptions", {"stream": True, "stream_include_usage": True}),
    ],
)
def test_the_pieces_of_long_audio_share_one_object(server, route, options):
    timings = post(server, route, 31, **options).timings
    assert (timings["prompt_n"], timings["predicted_n"]) == (2 * PROMPT_TOKENS, 2)
