"""A vLLM backend for LMQL."""

import itertools
from typing import Any

import lmql
from lmql.models.lmtp.backends.lmtp_model import LMTPModel

from lmql_vllm.backend import Backend
from lmql_vllm.engines import BackendError, Engine
from lmql_vllm.server import Server

__all__ = ["BackendError", "model"]

_numbers = itertools.count(1)


def model(
    name: str,
    *,
    url: str | None = None,
    api_key: str | None = None,
    tokenizer: str | None = None,
    timeout: float = 600,
    **engine_options: Any,
) -> lmql.LLM:
    """Return a model for LMQL: served at `url`, or else loaded here with `engine_options`.

    It connects or loads now, since LMQL waits for ever for a backend that fails to start.
    """
    engine: Engine
    if url is None:
        from lmql_vllm.local import Local

        engine = Local(name, tokenizer or name, engine_options)
    elif engine_options:
        raise TypeError(f"With url, give these to the server: {', '.join(engine_options)}")
    else:
        engine = Server(url, name, api_key, timeout)
    tokenizer = tokenizer or engine.source
    backend = Backend(engine, lmql.tokenizer(tokenizer).eos_token_id)

    # LMQL asks for the backend again with each query. Its default transport would do so in
    # another process, which knows nothing of this one.
    identifier = f"vllm-{next(_numbers)}/{name.replace(':', '-')}"
    LMTPModel.registry[identifier] = lambda **_: backend
    return lmql.model(identifier, tokenizer=tokenizer, inprocess=True, async_transport=True)
