# From the repository's root: docker build -f deploy/Dockerfile -t dist-engine .
FROM python:3.12-slim

# Triton builds its launchers with gcc. KubeRay's probes and our preStop hooks call wget. Without libibverbs and its
# providers, NCCL would leave InfiniBand and RoCE unused.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/dist-engine
RUN pip install --no-cache-dir -c /opt/dist-engine/constraints.txt '/opt/dist-engine[ray,nixl,otel]' vllm-router \
    && useradd --uid 1000 --create-home engine \
    && install -d -o engine /cache
# Helm charts for vLLM hard-code `vllm serve` as the command.
RUN ln -s dist-engine /usr/local/bin/vllm

USER 1000
WORKDIR /home/engine
ENV DIST_ENGINE_IN_IMAGE=1 HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH
EXPOSE 8000
ENTRYPOINT ["dist-engine", "serve"]
