"""Configure vLLM's logging without closing the handlers of the application around it."""

import logging.config
import weakref
from typing import Any

# The logging module has no public way to list its handlers, or to spare some.
_internals: Any = logging
_ours: weakref.WeakSet[logging.Handler] = weakref.WeakSet()


def configure_beside_host(config: dict[str, Any]) -> None:
    """As `dictConfig`, which closes every handler. This closes only those that it made before."""
    with _internals._lock:
        handlers, by_name = _internals._handlerList, _internals._handlers
        hosts = [reference for reference in handlers if reference() not in _ours]
        names = {name: handler for name, handler in by_name.items() if handler not in _ours}
        handlers[:] = [reference for reference in handlers if reference() in _ours]
        try:
            logging.config.dictConfig(config)
        finally:
            _ours.update(filter(None, (reference() for reference in handlers)))
            handlers[:0] = hosts
            for name, handler in names.items():
                by_name.setdefault(name, handler)
