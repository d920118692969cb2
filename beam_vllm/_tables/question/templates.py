"""Templates such as "Rate this: {review}". Nothing in them is evaluated."""

import operator
import re
from typing import Any

from beam_vllm._core import (
    ConfigError,
    Row,
    RowFault,
    cell_text,
    must_be,
    setting,
)
from beam_vllm._tables.values.cells import look_up
from beam_vllm._tasks import control_tokens

BRACES_ADVICE = "For a brace that is only text, double it: {{ or }}."

_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


class Template:
    """A text with the names of cells in braces, for the setting `name`.

    `marks_tags` is for text that a model continues, in which a cell's tags must stay text.
    """

    def __init__(self, name: str, text: Any, *, marks_tags: bool = False) -> None:
        self._marks_tags = marks_tags
        if not isinstance(text, str):
            raise must_be(name, "text", text)
        self.setting = setting(name, given=text)
        self.fields: list[str] = []
        self.literals = [""]
        for number, piece in enumerate(_PIECE.split(text)):
            if number % 2 == 0 or piece in ("{{", "}}"):
                self.literals[-1] += piece[0] if number % 2 else piece
            elif piece[1:-1].strip():
                self.fields.append(piece[1:-1].strip())
                self.literals.append("")
            else:
                raise ConfigError(
                    f"{self.setting} has {piece!r} with no column's name, as in {{review}}. "
                    f"{BRACES_ADVICE}"
                )

    @property
    def sole_field(self) -> str | None:
        """The field's name, if the template is that and nothing else."""
        return self.fields[0] if self.literals == ["", ""] else None

    def is_empty_for(self, row: Row) -> bool:
        return bool(self.fields) and not any(map(str.strip, self.texts_in(row)))

    def texts_in(self, row: Row) -> list[str]:
        return [cell_text(look_up(row, name)) for name in self.fields]

    def render(self, row: Row) -> str:
        return self.fill(self.texts_in(row))

    def fill(self, texts: list[str]) -> str:
        texts = list(map(control_tokens.marked, texts)) if self._marks_tags else texts
        return "".join(map(operator.add, self.literals, [*texts, ""]))


def row_fault(row: Row, reason: str) -> RowFault:
    """Returns the fault of a row whose cells make no request, with its place in its file."""
    return RowFault(
        "invalid_request", f"{row.file}, line {row.line}: {reason}" if row.file else reason
    )
