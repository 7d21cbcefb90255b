# The fork on upstream's image of the same release:
#   vllm-fork build --delta
#   docker build -f Dockerfile --build-arg VLLM_VERSION=<release> -t vllm-fork dist
ARG VLLM_VERSION
FROM vllm/vllm-openai:v${VLLM_VERSION}
ARG VLLM_VERSION
# A build from source has no delta, so its whole wheel is installed, with those of any patched
# packages. A build of another release matches no file. The image's other packages stay as they are.
RUN --mount=type=bind,target=/dist \
    set -- /dist/vllm-"${VLLM_VERSION}"+*_"$(uname -m)".pyz; \
    if [ -e "$1" ]; then \
        python3 "$@"; \
    else \
        uv pip install --system --no-cache --no-deps --reinstall \
            /dist/vllm-"${VLLM_VERSION}"+*_"$(uname -m)".whl \
            $(find /dist -maxdepth 1 -name '*+*.whl' ! -name 'vllm-*'); \
    fi
