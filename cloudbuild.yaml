# Builds an image on Cloud Build. docs/guides/dataflow.md gives the command.
substitutions:
  _DOCKERFILE: Dockerfile  # The workers'. The launcher's is flex_template/Dockerfile.
  _MODEL: ""  # A model to put in the image.
  _HF_SECRET: ""  # For a gated model, the name of the secret that holds a Hugging Face token.

steps:
  # The token goes to a volume, which keeps it out of the build's context and its log.
  - name: gcr.io/cloud-builders/gcloud
    entrypoint: bash
    args:
      - -c
      - |
        if [ -n "${_HF_SECRET}" ]; then
          gcloud secrets versions access latest --secret "${_HF_SECRET}"
        fi > /secrets/hf_token
    volumes:
      - {name: secrets, path: /secrets}

  - name: gcr.io/cloud-builders/docker
    env:
      - DOCKER_BUILDKIT=1  # The Dockerfile's secret mount needs BuildKit.
    args:
      - build
      - --file=${_DOCKERFILE}
      - --secret=id=hf_token,src=/secrets/hf_token
      - --build-arg=MODEL=${_MODEL}
      - --tag=${_IMAGE}
      - .
    volumes:
      - {name: secrets, path: /secrets}

images:
  - ${_IMAGE}

# The default of one hour may be too short to download and push CUDA, vLLM and a model.
timeout: 14400s

options:
  diskSizeGb: 300
  # A build with its own service account may not use the default bucket for logs.
  logging: CLOUD_LOGGING_ONLY
