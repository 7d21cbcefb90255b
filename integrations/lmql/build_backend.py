"""flit's backend, which first refuses a Python on which LMQL cannot run.

`requires-python` says the same, but uv ignores its upper bound.
"""

import sys

if sys.version_info >= (3, 14):
    sys.exit(
        "LMQL 0.7.3 cannot run on Python 3.14 or later. Install lmql-vllm in an environment with "
        "Python 3.10 to 3.13, and give it the url of your vLLM server, which may run on any Python."
    )

from flit_core.buildapi import *  # noqa: F403
