"""When an answer equals its gold. Each value becomes one text, and equal texts are equal values."""

import decimal
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from beam_vllm._core import cell_text
from beam_vllm._tables.values.given_tables import comparable, without_guards
from beam_vllm._tables.values.typed_values import ColumnSurvey, Kind, ValueType, read_value

EMPTY_LIST = "[]"
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[T ]00:00(:00(\.0+)?)?(Z|\+00:00)?")
_SIGN_OR_DECIMAL = re.compile(r"((?<![\w.])-(?=\d)|(?<![\d.])\d+\.\d+(?!\.?\d))")
_OTHER_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\xad\u200b\u2060\ufeff]")
_KIND_OF_ARROW_TYPE: dict[str, Kind] = {
    "string": "text",
    "bool": "boolean",
    "date": "date",
    "timestamp": "moment",
    "time": "time",
    "int": "integer",
    "double": "number",
    "decimal": "number",
}


def type_of(arrow_type: str) -> ValueType:
    """Returns the type of a column whose Arrow type the job's record names."""
    inner = re.fullmatch(r"list<item: (.*)>", arrow_type)
    name = re.split("[^a-z]", inner[1] if inner else arrow_type)[0]
    return ValueType(_KIND_OF_ARROW_TYPE.get(name, "any"), is_list=bool(inner))


def common_type(
    known: Sequence[ValueType | None], models: Sequence[ColumnSurvey], truth: ColumnSurvey
) -> ValueType:
    """Returns the type by which one field is read in all the tables, and in the truth."""
    type_ = next(filter(None, known), ValueType(is_list=models[0].has_lists))
    labels = [label for one in known if one for label in one.labels]
    has_labels = all(one and one.labels for one in known)
    type_ = type_._replace(labels=list(dict.fromkeys(labels)) if has_labels else ())
    # A spreadsheet has made a number of 10.20, or the gold has amounts such as RM20.40.
    has_numbers = truth.has_floats or (truth.currencies and not truth.has_words)
    if type_.kind == "text" and has_numbers and not has_labels:
        type_ = type_._replace(kind="any")
    said = {currency for model in models for currency in model.currencies}
    if type_.kind == "any" and said and len(said | truth.currencies) > 1:
        return type_._replace(kind="text")  # The currency is part of the answer.
    return type_


class Equality(NamedTuple):
    """The rule for one column.

    Attributes:
        is_gold: A cell that cannot be read is then an error. A model's is only wrong.
        is_loose: Punctuation and spacing in text make no difference.
    """

    type: ValueType
    column: ColumnSurvey
    is_gold: bool = False
    is_loose: bool = False

    def value(self, cell: Any) -> Any:
        """Reads a cell. Raises ValueError for gold that cannot be read."""
        try:
            return read_value(cell, self.type, self.column)
        except ValueError:
            if self.is_gold:
                raise
            return cell_text(cell)

    def text(self, value: Any) -> str:
        """Returns "" for no value. A list's order makes no difference, but its repeats do."""
        if isinstance(value, list):
            return json.dumps(sorted(map(self.text, value)))
        if isinstance(value, dict):
            rule = Equality(ValueType(), ColumnSurvey(), is_loose=self.is_loose)
            fields = {str(name): rule.text(rule.value(item)) for name, item in value.items()}
            filled = {name: text for name, text in fields.items() if text not in ("", EMPTY_LIST)}
            return json.dumps(filled, sort_keys=True) if filled else ""
        if type(value) in (int, float, decimal.Decimal):
            return _number_text(str(value))
        text = _INVISIBLE.sub("", _OTHER_SPACES.sub(" ", without_guards(cell_text(value)))).strip()
        if midnight := _MIDNIGHT.fullmatch(text):
            text = midnight[1]
        elif (
            text[4:5] == "-" and text[10:11] in ("T", " ")
        ) or self.type.kind == "time":  # One moment may be in any time zone.
            text = comparable(text)
        return (_without_punctuation(text) if self.is_loose else text).casefold()


def _number_text(text: str) -> str:
    return str(decimal.Decimal(text).normalize(decimal.Context(prec=len(text))) or 0).lower()


def _without_punctuation(text: str) -> str:
    """A minus sign and a decimal point stay, as they change what a number means."""
    pieces = _SIGN_OR_DECIMAL.split(text)
    pieces[::2] = (
        "".join(c for c in piece if unicodedata.category(c)[0] not in "PZC")
        for piece in pieces[::2]
    )
    bare = "".join(pieces)
    # Digits that are left must equal the same digits that were read as a number.
    return _number_text(bare) if re.fullmatch(r"[1-9][0-9]*", bare) else bare or text
