#!/bin/sh
# The GPU bundle's entry point: see steps.py. Results go to $OUT, and arguments to layer_speed.py.
set -eu
OUT=$(realpath -m "${OUT:-results}")
cd "$(dirname "$0")"
export OUT PYTHONPATH="$PWD:$PWD/packages${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" steps.py "$@"
