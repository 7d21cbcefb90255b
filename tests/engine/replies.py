"""One way to ask all four endpoints, through the real clients, and to check their `timings`."""

import json
from dataclasses import dataclass

import anthropic
import pytest
import requests

FIELDS = [
    "cache_n",
    "prompt_n",
    "prompt_ms",
    "prompt_per_token_ms",
    "prompt_per_second",
    "predicted_n",
    "predicted_ms",
    "predicted_per_token_ms",
    "predicted_per_second",
]
DRAFT_FIELDS = ["draft_n", "draft_n_accepted"]
ENDPOINTS = ["chat", "completions", "responses", "messages"]
every_endpoint = pytest.mark.parametrize("endpoint", ENDPOINTS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@dataclass
class Reply:
    parts: list[dict]
    """The reply, or each event of it, as the client parsed it."""
    n: int = 1

    @property
    def text(self):
        return json.dumps(self.parts)

    @property
    def timings(self):
        """Readers take a null or a second object badly: the top level has one, at the very end.

        A stream may also have one copy, nested where a client's helper keeps it.
        """
        assert not any("timings" in part for part in self.parts[:-1])
        timings = self.parts[-1]["timings"]
        nested = [part.get(key) or {} for part in self.parts for key in ("usage", "response")]
        copies = [each["timings"] for each in nested if "timings" in each]
        assert copies in ([], [timings])
        assert self.text.count('"timings"') == 1 + len(copies)
        assert list(timings) in (FIELDS, FIELDS + DRAFT_FIELDS)
        return timings

    @property
    def usage(self):
        """Tokens in the prompt, and tokens generated."""
        usages = (part.get("response", part).get("usage") for part in reversed(self.parts))
        usage = next(filter(None, usages))
        if "prompt_tokens" in usage:
            return usage["prompt_tokens"], usage["completion_tokens"]
        cached = sum(usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
        return usage["input_tokens"] + cached, usage["output_tokens"]

    def check(self, sequences=1):
        """Compare with `usage`. With `n` above 1, the prompt must be too short to be cached."""
        timings, (prompt, generated) = self.timings, self.usage
        assert timings["cache_n"] + timings["prompt_n"] == prompt
        assert timings["predicted_n"] == generated
        computed = timings["prompt_n"] * self.n
        for phase, tokens in ("prompt", computed), ("predicted", generated - sequences):
            ms = timings[f"{phase}_ms"]
            assert timings[f"{phase}_per_token_ms"] == pytest.approx(tokens and ms / tokens)
            assert timings[f"{phase}_per_second"] == pytest.approx(1000 * tokens / ms)
        return timings


def ask(server, endpoint, prompt, stream=False, include_usage=True, tokens=6, **options):
    """Generates exactly `tokens`, unless `options` say otherwise."""
    messages = [{"role": "user", "content": prompt}]
    length = {"min_tokens": tokens} if endpoint == "messages" else {"ignore_eos": True}
    body = {"temperature": 0} | length | options
    call = {"model": server.model, "stream": stream, "extra_body": body}
    if stream and endpoint in ("chat", "completions"):
        call["stream_options"] = {"include_usage": include_usage}
    client = server.client
    if endpoint == "messages":
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    with client:
        if endpoint == "chat":
            reply = client.chat.completions.create(messages=messages, max_tokens=tokens, **call)
        elif endpoint == "completions":
            reply = client.completions.create(prompt=prompt, max_tokens=tokens, **call)
        elif endpoint == "responses":
            reply = client.responses.create(input=prompt, max_output_tokens=tokens, **call)
        else:
            reply = client.messages.create(messages=messages, max_tokens=tokens, **call)
        parts = [part.to_dict(warnings=False) for part in (reply if stream else [reply])]
    return Reply(parts, options.get("n", 1))


def read(reply, n=1):
    """The body of a reply that `requests` got: JSON, or events that end in [DONE]."""
    assert reply.ok, reply.text
    if "event-stream" not in reply.headers["content-type"]:
        return Reply([reply.json()], n)
    *events, done = reply.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return Reply([json.loads(event.removeprefix("data: ")) for event in events], n)


def metric(server, name):
    lines = requests.get(f"{server.url}/metrics").text.splitlines()
    (line,) = (line for line in lines if line.startswith(f"vllm:{name}{{"))
    return float(line.split()[-1])
