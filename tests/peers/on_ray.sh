# Run a command beside a Ray cluster that believes it has two GPUs. isolated.py ends the cluster.
set -eu
[ "$PPID" = 1 ] || { echo "Start Ray only through isolated.py." >&2; exit 2; }
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex())")
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export RAY_worker_niceness=0  # Or any other load on the machine starves them.
python -m ray.scripts.scripts start --head --node-ip-address 127.0.0.1 --num-gpus 2 --num-cpus "${CPUS:-1}" \
    --include-dashboard false --disable-usage-stats --object-store-memory 100000000
RAY_ADDRESS=127.0.0.1:6379 exec "$@"
