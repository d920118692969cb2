# The image for Dataflow GPU workers. docs/guides/dataflow.md shows how to build and use it.
# A job's launcher must have the Beam and Python versions that are named here.
FROM apache/beam_python3.12_sdk:2.79.0 AS beam

# The devel image, because vLLM compiles some of its kernels when it starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu removes superseded versions from its archive, so a pin would break the build in weeks.
# With cuda-compat, a data center GPU can run CUDA 13 on an older driver. It stays off the library
# path, as it would break a newer driver, and is put there for an engine that needs it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
      ca-certificates cuda-compat-13-0 python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv

# Dataflow mounts the driver in /usr/local/nvidia. Without the last variable, Beam's boot program
# would make a virtual environment of its own, which cannot see the packages in /opt/venv.
ENV PATH=/opt/venv/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1

COPY requirements/image.txt /tmp/image.txt
RUN pip install --no-cache-dir --no-deps --requirement /tmp/image.txt

# Each worker would otherwise fetch or compile these while its GPU waits. Left to itself, the
# command looks for a GPU, which a build does not have.
# They are large, so they get a layer of their own.
# hadolint ignore=DL3059
RUN VLLM_TARGET_DEVICE=cpu PIP_NO_CACHE_DIR=1 vllm download-kernels

# A model named here goes to /models/MODEL. The token for a gated one stays out of the image.
# Its original/ folder would be a second copy of the weights, which vLLM does not read.
ARG MODEL=""
RUN --mount=type=secret,id=hf_token \
    if [ -n "$MODEL" ]; then \
      HF_TOKEN_PATH=/run/secrets/hf_token hf download "$MODEL" --local-dir "/models/$MODEL" \
        --exclude "original/*"; \
    fi

COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY beam_vllm /tmp/source/beam_vllm
RUN pip install --no-cache-dir --no-deps --no-build-isolation /tmp/source

COPY --from=beam /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
