# The image of the Flex Template's launcher. docs/guides/dataflow.md shows how to build and use it.
# It only submits a job, so it has no vLLM. Workers run the image of the Dockerfile one folder up.
# Only Python and Google's launcher come from this image. The packages are pinned below.
# hadolint ignore=DL3007
FROM gcr.io/dataflow-templates-base/python312-template-launcher-base:latest

# A job is sent to the workers as pickles, so the launcher takes the versions of their packages.
COPY requirements/image.txt /tmp/image.txt
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY beam_vllm /tmp/source/beam_vllm
RUN pip install --no-cache-dir --constraint /tmp/image.txt "/tmp/source[gcp]"

COPY flex_template/main.py /template/main.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/main.py
