#!/bin/sh
# The kernel tests, then the benchmark, which takes this script's arguments. Results go to $OUT.
set -u
OUT=$(realpath -m "${OUT:-results}")
mkdir -p "$OUT"
cd "$(dirname "$0")"
export PYTHONPATH="$PWD:$PWD/packages${PYTHONPATH:+:$PYTHONPATH}"
python=${PYTHON:-python3}

# Most of the time goes on compiling, so the files run side by side. The benchmark runs alone.
status=0 jobs=
for file in low_bit/test_*.py; do
    "$python" -m pytest -q -p no:cacheprovider "$file" >"$OUT/$(basename "$file" .py).log" 2>&1 &
    jobs="$jobs $!"
done
for job in $jobs; do
    wait "$job" || status=1
done
tail -n 1 "$OUT"/test_*.log

"$python" layer_speed.py --out "$OUT" "$@" >"$OUT/layers.log" 2>&1 || status=1
cat "$OUT/layers.log"
exit $status
