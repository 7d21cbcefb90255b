"""A request's sequences share one mask: in the frontend, on the wire and in the engine."""

import asyncio
import contextlib
import contextvars
import json
import math
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_gemlite.sampling import transport
from vllm_gemlite.sampling.bias_parsing import take_out_bias
from vllm_gemlite.sampling.fallback import FallbackToken
from vllm_gemlite.sampling.masks import SharedMasks
from vllm_gemlite.sampling.packing import parsed_bias, with_packed_mask

MODEL = SimpleNamespace(get_vocab_size=lambda: 50_000)
MASKS = {
    "logit_bias": dict.fromkeys(map(str, range(20_000)), -1),
    "allowed_token_ids": list(range(20_000)),
}


class Client:
    """vLLM's encoder and decoder, with our two ends around them."""

    def __init__(self, index=0):
        self.index = index
        self.sizes = []

    def send(self, params, receiver, engine=None, is_interrupted=False):
        request = EngineCoreRequest("0", None, None, params, None, 0.0, None, None, None)
        request.client_index = self.index
        with transport.sending_mask_once(self, request, engine) as outgoing:
            if is_interrupted:
                raise KeyboardInterrupt
            frames = MsgpackEncoder().encode(outgoing)
        self.sizes.append(sum(map(len, frames)))
        received = MsgpackDecoder(EngineCoreRequest).decode(frames)
        receiver.restore(received)
        return received.sampling_params


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(transport, "time", clock)
    return clock


def packed(**masks):
    return with_packed_mask(SamplingParams(**masks), MODEL)


def test_the_prompts_of_a_request_share_its_masks():
    completion = CompletionRequest(prompt=["a", "b"], **MASKS)
    chats = [[{"role": "user", "content": "a"}]] * 2
    batch = BatchChatCompletionRequest(messages=chats, **MASKS)
    for each in [completion] * 2, map(batch.to_chat_completion_request, chats):
        first, second = (request.to_sampling_params(1, {}) for request in each)
        assert first.logit_bias is second.logit_bias
        assert first.allowed_token_ids is second.allowed_token_ids
        with pytest.raises(TypeError, match="assign a copy"):
            first.logit_bias[0] = 1.0
        first, second = (with_packed_mask(params, MODEL).clone() for params in (first, second))
        assert first._mask is second._mask
        assert (first.logit_bias, first.allowed_token_ids) == (None, None)


def test_a_bias_that_is_parsed_ahead_is_the_one_that_the_route_would_parse():
    fields = {"prompt": "é", "vllm_xargs": {"logit_bias": 1}} | MASKS
    body, bias = asyncio.run(take_out_bias(json.dumps(fields, indent=1).encode()))
    rest = json.loads(body)
    assert len(rest["logit_bias"]) == 1
    with pytest.raises(VLLMValidationError, match="logit_bias"):
        CompletionRequest(**rest).to_sampling_params(1, {})

    context = contextvars.copy_context()
    context.run(parsed_bias.set, bias)
    request = context.run(CompletionRequest, **rest)
    assert request.logit_bias is bias
    assert bias.clamped == dict.fromkeys(range(20_000), -1)
    assert request.model_dump(exclude={"request_id"}) == CompletionRequest(**fields).model_dump(
        exclude={"request_id"}
    )


@pytest.mark.parametrize("entry", [{"1," * 50_000: 1}, {"1": [1] * 50_000}, {"1": math.nan}])
def test_an_odd_bias_is_left_to_the_route(entry):
    body = json.dumps({"logit_bias": MASKS["logit_bias"] | entry}).encode()
    assert asyncio.run(take_out_bias(body)) == (body, None)


@pytest.mark.parametrize("size", [1024, 20_000])
def test_a_mask_is_sent_once_and_kept_once(clock, size):
    client, receiver = Client(), transport.MaskReceiver()
    bias = dict.fromkeys(range(size), -1.5)
    params = packed(logit_bias=bias)
    first, *others = (client.send(params, receiver) for _ in range(3))
    assert 12 * size < client.sizes[0] < 12 * size + 300
    assert max(client.sizes[1:]) < 300
    assert first.logit_bias == (bias if size == 1024 else None)
    assert all(other._mask is first._mask for other in others)
    assert all(other.logit_bias is first.logit_bias for other in others)


def test_an_engine_that_replaces_another_gets_the_mask(clock):
    client, params = Client(), packed(allowed_token_ids=[5])
    client.send(params, transport.MaskReceiver())
    clock.now += 2
    assert client.send(params, transport.MaskReceiver()).allowed_token_ids == [5]


def test_each_request_gets_its_own_mask_among_clients_engines_and_interrupts(clock):
    pick = random.Random(0)
    clients = [Client(0), Client(1)]
    engines = {name: transport.MaskReceiver() for name in (b"0", b"1")}
    requests = [packed(allowed_token_ids=[token]) for token in range(14)]
    for _ in range(2000):
        params, engine = pick.choice(requests), pick.choice(list(engines))
        with contextlib.suppress(KeyboardInterrupt):
            received = pick.choice(clients).send(
                params, engines[engine], engine, pick.random() < 0.2
            )
            assert received.allowed_token_ids == params.allowed_token_ids


def processors_for(*requests):
    """Ours, as the samplers chain them, with one slot for each request."""
    slots = SimpleNamespace(max_num_reqs=len(requests), vocab_size=MODEL.get_vocab_size())
    stock = SimpleNamespace(add_request=lambda *_: False, apply=lambda logits, _: logits)
    processors = [SharedMasks(stock, slots), FallbackToken()]
    used = [[each.add_request(*slot) for each in processors] for slot in enumerate(requests)]
    return processors, used


def test_sequences_share_one_row_in_the_worker():
    params = packed(allowed_token_ids=list(range(2000)))
    (masks, _), _ = processors_for(*(pickle.loads(pickle.dumps(params)) for _ in range(3)))
    assert len(masks._rows) == 3
    assert len({row.data_ptr() for row in masks._rows.values()}) == 1


def test_the_samplers_never_wait_for_the_device():
    """A tensor on the meta device raises if its values are read."""
    constrained = packed(allowed_token_ids=list(range(2000)), logit_bias={5: -math.inf})
    processors, used = processors_for(SamplingParams(), constrained)
    assert used == [[False, False], [True, True]]
    for slots, changes in ([0], 0), ([0, 1], 2):
        mapping = torch.tensor(slots, device="meta")
        context = SimpleNamespace(idx_mapping_np=np.array(slots), expanded_idx_mapping=mapping)
        logits = torch.empty(len(slots), MODEL.get_vocab_size(), device="meta")
        for processor in processors:
            assert processor.apply(logits, context) is logits
        assert logits._version == changes
