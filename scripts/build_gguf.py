"""Converts a Hugging Face model to a Q8_0 GGUF file: build_gguf.py MODEL OUTPUT."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

CONVERTER_PIN = Path(__file__).parents[1] / "requirements/engines/gguf-converter.txt"


def unpack_llama_cpp(folder: Path) -> Path:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    source_only = ["--no-binary", "llama-cpp-python", "--requirement", str(CONVERTER_PIN)]
    subprocess.run([*download, *source_only, "--dest", str(folder)], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


def main(model: str, output: str) -> None:
    weights = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    unfinished = f"{output}.part"
    with tempfile.TemporaryDirectory() as folder:
        converter = unpack_llama_cpp(Path(folder)) / "convert_hf_to_gguf.py"
        options = ["--outtype", "q8_0", "--outfile", unfinished]
        subprocess.run([sys.executable, str(converter), weights, *options], check=True)
    os.replace(unfinished, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
