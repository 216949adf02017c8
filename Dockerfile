# The image for hardware.kubernetes.image. Build it from the clone that you submit from: pods refuse any other version.
#
#   docker build --platform linux/amd64 --tag REGISTRY/launch:TAG .
#
# torch's wheels bring CUDA, and the node brings the driver. For one older than 580, add --build-arg TORCH=cu126.
FROM python:3.11-slim-bookworm

# Triton, inductor and DeepSpeed compile at run time. NCCL needs the verbs libraries for RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# Some clusters mount the driver's libraries there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PIP_NO_CACHE_DIR=1

WORKDIR /opt/launcher
COPY pyproject.toml constraints.txt README.md ./
COPY conf conf
COPY recipes recipes
COPY src src

ARG TORCH=auto
RUN build=$(PYTHONPATH=src python -m launcher.hardware.torch_builds "$TORCH") \
    && echo "$build" | xargs pip install \
    && grep -v '^torch==' constraints.txt > /tmp/constraints.txt \
    && pip install --constraint /tmp/constraints.txt '.[stores,embed]'

CMD ["launch", "--help"]
