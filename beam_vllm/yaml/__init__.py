"""For Beam YAML pipelines. Name `beam_vllm.yaml.Generate` in a provider of type `python`."""

from beam_vllm.yaml._generate import Generate

__all__ = ["Generate"]
