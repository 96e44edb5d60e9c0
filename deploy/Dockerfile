# From the repository's root:
#   docker build -f deploy/Dockerfile -t embank:0.2.0 .
#   docker build -f deploy/Dockerfile -t embank:0.2.0-cuda --target cuda .
#   docker build -f deploy/Dockerfile -t embank:0.2.0-trainer --target trainer .
ARG PYTHON=python:3.12-slim

FROM ${PYTHON} AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM ${PYTHON} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore HOME=/tmp
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install /wheels/*.whl \
    && useradd --uid 10001 --user-group --home-dir /tmp embank \
    && install -d -o embank -g embank /data
EXPOSE 7070 9470
ENTRYPOINT ["embank-server"]

# NVRTC and the CUDA runtime come as wheels, and the container runtime mounts the driver.
FROM base AS cuda
ARG EXTRA=cuda
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install "$(ls /wheels/*.whl)[${EXTRA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility EMBANK_DEVICE=cuda:0
USER 10001:10001

FROM base AS trainer
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install "$(ls /wheels/*.whl)[torch]"
COPY deploy/trainer/train.py /app/train.py
ENTRYPOINT ["torchrun"]
USER 10001:10001

# Last, so that it is the default.
FROM base AS cpu
USER 10001:10001
