"""Spells a document's path as a job first did, so that `./scans` finds the answers for `scans`.

A document's path is in its cells, and from there in its pages' names and maybe in its prompt. Keys
are made with the first spelling. What is sent and written has the spelling of the present run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from beam_vllm._core import OpenAIChatMessage, Page, Request, Row, beside, changed

_IMAGE_FIELDS = ("image", "image_url", "url")  # Those of a message's parts.


class Respelling(NamedTuple):
    """Changes one document's path from its present spelling to its first."""

    present: str
    first: str
    text: str  # The document's own text, if that mentions the path. It is left as it is.

    def of(self, value: Any) -> Any:
        """Returns a copy of a request, a prompt or a row's cells, with the first spelling."""
        match value:
            case str():
                pieces = value.split(self.text) if self.text else [value]
                return self.text.join(piece.replace(self.present, self.first) for piece in pieces)
            case Request():
                return changed(value, prompt=self.of(value.prompt), **self.of(value.params))
            case OpenAIChatMessage():
                return replace(value, content=self.of(value.content))
            case list():
                return [self.of(item) for item in value]
            case dict():
                return {
                    name: self.of_image(item) if name in _IMAGE_FIELDS else self.of(item)
                    for name, item in value.items()
                }
        return value

    def of_image(self, image: Any) -> Any:
        """Respells only a page's name. An image file is known by its bytes, so it must open."""
        is_file = isinstance(image, str) and not Page.named(image)
        return image if is_file else self.of(image)


@dataclass(frozen=True)
class FirstPaths:
    """Gives a document's row the path that the job first knew it by.

    `folders` has the first spelling of each folder of documents that is spelled otherwise now.

    A folder is spelled as the start of its files' paths, such as `./scans/`.
    """

    folders: Mapping[str, str] = field(default_factory=dict)

    def respelling(self, row: Any) -> Respelling | None:
        """Returns None unless the row is a document, or a page, from one of those folders."""
        if not (self.folders and isinstance(row, Row) and row.get("path") == row.file):
            return None
        folder, text = beside(row.file, ""), str(row.get("text"))
        if folder not in self.folders:
            return None
        first = self.folders[folder] + row.file.removeprefix(folder)
        return Respelling(row.file, first, text if row.file in text else "")

    def row(self, row: Any) -> Any:
        """Returns the row as the first spelling gave it."""
        respelling = self.respelling(row)
        return row.with_cells(respelling.of(row)) if respelling else row
