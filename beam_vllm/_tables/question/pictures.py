"""Finds the pictures in a row's cells."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from beam_vllm._core import Page, Row, RowFault, plain
from beam_vllm._tables.question.templates import Template, row_fault
from beam_vllm._tables.values.cells import as_conversation, look_up
from beam_vllm._tasks import image_format


def is_picture(cell: Any) -> bool:
    """Whether it is the name of a page, a PIL image, or an image file's bytes."""
    if isinstance(cell, str):
        return "&sha=" in cell[-21:] and Page.named(cell) is not None
    if isinstance(cell, list):
        return bool(cell) and is_picture(cell[0])
    data = cell.get("bytes") if isinstance(cell, dict) else cell  # As datasets stores one.
    return hasattr(cell, "getbands") or (isinstance(data, bytes) and bool(image_format(data)))


def images_of(template: Template, row: Row) -> list[Any]:
    """Paths, or the cell itself if it holds one image or several."""
    cell = plain(look_up(row, template.sole_field)) if template.sole_field else None
    if isinstance(cell, bytes | dict | list) or hasattr(cell, "getbands"):
        return cell if isinstance(cell, list) else [cell]
    if template.is_empty_for(row):
        raise row_fault(row, f"the cell that {template.setting} names is empty")
    return [template.render(row)]


def images_in(row: Row, templates: Sequence[Template], texts: Iterable[str]) -> list[Any]:
    """Those that the image templates name, and those in any of `texts` that is a conversation."""
    images = []
    for template in templates:
        with contextlib.suppress(RowFault):
            images += images_of(template, row)
    for text in texts:
        for turn in (as_conversation(text) if '"image' in text else None) or ():
            parts = turn["content"] if isinstance(turn.get("content"), list) else ()
            for part in (part for part in parts if isinstance(part, dict)):
                link = part.get("image_url")
                images.append(
                    part.get("image") or (link.get("url") if type(link) is dict else link)
                )
    return images
