# From the repository's root: docker build -f deploy/Dockerfile -t dist-engine .
FROM python:3.12-slim

# Triton builds its launchers with gcc, and KubeRay's own probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/dist-engine
RUN pip install --no-cache-dir -c /opt/dist-engine/constraints.txt '/opt/dist-engine[ray]' \
    && useradd --uid 1000 --create-home engine \
    && install -d -o engine /cache

USER 1000
WORKDIR /home/engine
ENV DIST_ENGINE_IN_IMAGE=1 HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["dist-engine", "serve"]
