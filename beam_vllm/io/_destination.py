"""The names of all the files that belong to one output."""

import dataclasses
import os
import re

from beam_vllm._filesystems import is_local
from beam_vllm._types import ConfigError, did_you_mean, must_be
from beam_vllm.io._paths import beside, extension

FAILED_SUFFIX = ".failed.jsonl"
OUTPUT_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text", "batch")

_FORMAT_OF_EXTENSION = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "txt": "text",
}


@dataclasses.dataclass(frozen=True)
class Destination:
    path: str
    format: str
    num_shards: int

    @classmethod
    def of(cls, path: str, output_format: str | None = None, num_shards: int = 1) -> "Destination":
        path = os.path.expanduser(path) if is_local(path) else path
        if not os.path.basename(path) or (is_local(path) and os.path.isdir(path)):
            example = os.path.join(path, "answers.jsonl")
            raise ConfigError(f"The output {path} is a folder. Name a file, such as {example}.")
        if num_shards < 1:
            raise must_be("num_shards", "1 or more", num_shards)
        found = output_format or _FORMAT_OF_EXTENSION.get(extension(path))
        if found is None:
            known = [f".{name}" for name in _FORMAT_OF_EXTENSION]
            raise ConfigError(
                f"The name of the output {path} does not tell its format. End it with one of "
                f"{', '.join(known)}.{did_you_mean('.' + extension(path), known)}"
            )
        if found not in OUTPUT_FORMATS:
            raise ConfigError(
                f"output_format is {found!r}; choose from {', '.join(OUTPUT_FORMATS)}."
            )
        destination = cls(path, found, num_shards)
        if re.search(r"(?i)\.(gzip|bz2|xz)$", path) or (found == "parquet" and destination.gzipped):
            raise ConfigError(f"Cannot write {path}: only text formats are compressed, as .gz.")
        return destination

    @property
    def delimiter(self) -> str | None:
        return {"csv": ",", "tsv": "\t"}.get(self.format)

    @property
    def gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @property
    def shard_paths(self) -> list[str]:
        if self.num_shards == 1:
            return [self.path]
        name = os.path.basename(self.path)
        stem = os.path.splitext(name[:-3] if self.gzipped else name)[0]
        return [
            beside(self.path, f"{stem}-{shard:05}-of-{self.num_shards:05}{name[len(stem) :]}")
            for shard in range(self.num_shards)
        ]

    @property
    def failed_path(self) -> str:
        # Other extensions are kept, so that a.csv and a.jsonl never share one.
        return self.path.removesuffix(".jsonl") + FAILED_SUFFIX

    @property
    def parts_folder(self) -> str:
        # Beside a link's target, as a file cannot be renamed from one disk to another.
        path = os.path.realpath(self.path) if os.path.islink(self.path) else self.path
        return beside(path, f".{os.path.basename(path)}.parts")
