"""The command itself: progress on stderr, and the result on stdout."""

import os
import signal
import sys
import traceback
from contextlib import redirect_stdout

from vllm_gemlite.export.options import Options


def quantize(options: Options) -> int:
    """Returns the exit status: 0 when done, 2 if we cannot, and 130 after an interrupt."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
            result = _run(options)
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Nothing was written.", file=sys.stderr)
        return 130
    except Exception:
        traceback.print_exc()
        return 2
    print(result)
    return 0


def _run(options: Options) -> str:
    print("Loading vLLM.", file=sys.stderr)
    import torch

    from vllm_gemlite.export import output

    if not options.dry_run:
        output.check_new(options.out)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not torch.cuda.is_available():
        from vllm_gemlite.export import platform

        platform.install()
    from vllm_gemlite.export import dry_run, pipeline

    if options.dry_run:
        return dry_run.run(options)
    return pipeline.run(options)
