# One image for the head, the loaders and the trainers. From the repository's root:
#   docker build --file deploy/Dockerfile --tag raykg:0.3.0 .
# This file has been linted, but not built.
FROM python:3.11-slim

# KubeRay's probes may call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY raykg raykg
COPY actors actors
# torch's wheel brings the CUDA libraries, and the node provides the driver. ray[default] has the job server.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[train]" "ray[default]"

# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

USER 1000
WORKDIR /app
COPY deploy/job .
COPY examples examples
