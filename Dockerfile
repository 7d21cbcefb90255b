# The fork on upstream's image of the same release:
#   vllm-fork build --delta
#   docker build -f Dockerfile --build-arg VLLM_VERSION=<release> -t vllm-fork dist
ARG VLLM_VERSION
FROM vllm/vllm-openai:v${VLLM_VERSION}
ARG VLLM_VERSION
# dist/ may hold several builds. This takes the last, which constraints.txt names, or if that is
# of another release, the only one of this release. Without a delta, its whole wheel is installed,
# with those of the patched packages that it requires. The image's other packages stay as they are.
RUN --mount=type=bind,target=/dist \
    set -e; \
    build=$(grep -soP "^vllm==\Q${VLLM_VERSION}\E\+\K\S+" /dist/constraints.txt || echo '*'); \
    set -- /dist/vllm-"${VLLM_VERSION}"+${build}-*_"$(uname -m)".pyz; \
    [ -e "$1" ] || set -- /dist/vllm-"${VLLM_VERSION}"+${build}-*_"$(uname -m)".whl; \
    if [ $# -gt 1 ] || [ ! -e "$1" ]; then \
        echo "error: expected one build of vLLM ${VLLM_VERSION} for $(uname -m), and not: $*" >&2; \
        echo "Run 'vllm-fork build' for the one that you want, and then this." >&2; \
        exit 1; \
    elif [ "${1##*.}" = pyz ]; then \
        python3 "$1"; \
    else \
        needs=$(python3 -I -c 'import importlib.metadata as m, sys; \
print(*next(m.distributions(path=sys.argv[1:])).requires or (), sep="\n")' "$1"); \
        uv pip install --system --no-cache --no-deps --reinstall --no-index --find-links /dist "$1" \
            $(echo "$needs" | grep -oP '^[\w.-]+(\[.*\])?==[^+;]+\+\w+\.g[0-9a-f]{10}\b'); \
    fi
