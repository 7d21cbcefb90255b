# The fork's wheel on upstream's image of the same release:
#   docker build -f Dockerfile --build-arg VLLM_VERSION=<release> -t vllm-fork dist
ARG VLLM_VERSION
FROM vllm/vllm-openai:v${VLLM_VERSION}
ARG VLLM_VERSION
# A wheel of another release matches no file. The image's own dependencies stay as they are.
RUN --mount=type=bind,target=/wheels \
    uv pip install --system --no-cache --no-deps --reinstall \
    /wheels/vllm-"${VLLM_VERSION}"+*_"$(uname -m)".whl
