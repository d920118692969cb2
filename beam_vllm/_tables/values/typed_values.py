"""Reads the values that people type, in corrections, examples and gold.

A cell is read by the answer's type and by the rest of its column: `1,250` is 1.25 beside `0,5`, and
1250 beside `1,250.50`. A cell that could still mean two things is refused.
"""

import contextlib
import datetime
import decimal
import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from beam_vllm._core import Json, brief, cell_text, did_you_mean, fold, jsonable, plain
from beam_vllm._tables.values.cells import as_list
from beam_vllm._tables.values.given_tables import comparable, without_leading_zeros
from beam_vllm._tables.values.schema_types import without_null

# With "json", the schema allows an object or several types. With "any", no type is known.
Kind = Literal["any", "json", "text", "integer", "number", "boolean", "date", "moment", "time"]

_KIND_OF_TYPE: dict[Any, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_KIND_OF_TYPE["boolean"] = "boolean"
_KIND_OF_FORMAT: dict[Any, Kind] = {"date": "date", "date-time": "moment", "time": "time"}
_KIND_OF_FORMAT["decimal"] = "number"
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "0"), False)

# Other letters beside a number may change its size, as in "5 MB" or "3 BN", so these are listed.
_CURRENCY_NAMES = (
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|"
    "KES|KRW|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NZD|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|"
    r"TRY|TWD|UAH|USD|VND|ZAR|RM|Rp\.?|Rs\.?|[Kk]r\.?|Fr\.|Ft|Kč|lei|zł|円|元"
)
_CURRENCY = rf"{_CURRENCY_NAMES}|[A-Z]{{0,3}}[$¢£¥฿\u20a0-\u20c0]"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_CURRENCY})? ?(?P<inner_sign>-?)"
    r"(?P<digits>[\d.,' ]*\d[.,]?)(?P<exponent>[eE][-+]?\d{1,3})?"
    rf" ?(?P<after>{_CURRENCY})?(?P<last_sign>-?)",
    re.ASCII,
)
# For each decimal mark, the digits that can be written with it. India groups in twos.
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other}' ])(\d{{2,3}}(?P=gap))*\d{{3}})"
        rf"([{mark}](?P<fraction>\d*))?"
    )
    for mark, other in ((".", ","), (",", "."))
}
_CODE = re.compile(r"[-+]?0\d.*|\d+E\d+|\d\d+e\d+|.*\d[' ]\d.*")  # 02134, 12E3 or 555 123.
_LONGEST_NUMBER = 400
_LOCAL_DATE = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})(?: (.+))?")
_YEAR_FIRST_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ](.+))?")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")


class ValueType(NamedTuple):
    """What a column holds. With `is_list`, `kind` and `labels` are those of the items."""

    kind: Kind = "any"
    labels: Sequence[Any] = ()
    is_list: bool = False

    @classmethod
    def of_schema(cls, schema: Json, root: Json) -> "ValueType":
        if schema.get("type") == "array":
            item = cls.of_schema(without_null(schema.get("items"), root), root)
            return cls("json", is_list=True) if item.is_list else item._replace(is_list=True)
        kind = _KIND_OF_FORMAT.get(schema.get("format")) or _KIND_OF_TYPE.get(
            str(schema.get("type"))
        )
        return cls(kind or "json", [label for label in schema.get("enum", ()) if label is not None])


class _Amount(NamedTuple):
    readings: dict[str, int | decimal.Decimal]  # Its value with each decimal mark that it allows.
    currency: str


class ColumnSurvey:
    """What a column's cells show of how it is written. Add them all before any is read.

    Attributes:
        has_semicolons: Whether those separate the table's cells. A decimal comma is then as
            likely as a point.
        is_copy: Whether it is a copy of our output, which never writes a thousand as `1.000`.
    """

    def __init__(self, *, has_semicolons: bool = False, is_copy: bool = False) -> None:
        self.has_semicolons, self.is_copy = has_semicolons, is_copy
        self.decimal_marks: set[str] = set()
        self.day_first: set[bool] = set()
        self.currencies: set[str] = set()
        self.has_floats = self.has_lists = self.has_words = False

    def add(self, cell: Any) -> None:
        if not isinstance(cell := plain(cell), str):
            self.has_floats |= isinstance(cell, float) and cell == cell
            self.has_lists |= isinstance(cell, list)
        elif amount := _amount_in(text := cell.strip()):
            self.decimal_marks.update(amount.readings if len(amount.readings) == 1 else ())
            self.currencies.update(filter(None, [amount.currency]))
        elif text:
            self.has_words = True
            self.has_lists = self.has_lists or (text[0] == "[" and as_list(text) is not None)
        if isinstance(cell, str) and (date := _LOCAL_DATE.fullmatch(cell.strip())):
            first, second = int(date[1]), int(date[2])
            self.day_first.update([first > 12] if (first > 12) != (second > 12) else ())


def is_blank(cell: Any) -> bool:
    return not isinstance(cell, list) and not cell_text(cell).strip()


def read_value(cell: Any, type_: ValueType, column: ColumnSurvey) -> Any:
    """Returns what a cell means, or None if it is blank. Text keeps its spaces.

    A number is an int or a Decimal, and a date is ISO text. Raises ValueError, which says why not.
    """
    if problem := getattr(cell, "problem", None):  # A workbook's cell may hold an error.
        raise ValueError(f"{problem}.")
    if is_blank(cell := plain(cell)):
        return None
    if type_.is_list:
        item_type = type_._replace(is_list=False)
        return [read_value(item, item_type, column) for item in _items(cell, type_)]
    if type_.kind == "any" and isinstance(cell, list):
        return [read_value(item, type_, column) for item in cell]
    if type_.labels:
        if (label := _label(cell, type_.labels)) is None:
            advice = did_you_mean(text := cell_text(cell).strip(), map(cell_text, type_.labels))
            raise ValueError(f"{brief(text)} is none of the labels.{advice}")
        return label
    text = cell_text(cell).strip()
    match type_.kind:
        case "text":
            return cell_text(cell)
        case "boolean" if text.casefold() in _BOOLEANS:
            return _BOOLEANS[text.casefold()]
        case "boolean":
            raise ValueError(f"{brief(text)} is neither true nor false.")
        case "date" | "moment":
            return _date(text, type_.kind, column)
        case "time":
            return _clock(text)
        case "integer" | "number":
            return _number(text, type_.kind, column, is_typed=isinstance(cell, str))
        case "any" if isinstance(cell, str) and _is_plainly_a_number(text):
            return _number(text, "any", column, is_typed=True)
    if not isinstance(cell, str):
        return cell if isinstance(cell, decimal.Decimal) else jsonable(cell)
    value = _literal(text, type_.kind)
    return read_value(value, type_, column) if isinstance(value, list) else value


def _literal(text: str, kind: Kind) -> Any:
    """Reads JSON, or a dict or a list as Python prints it. Other text stays as it is."""
    if kind == "json" or text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    items = as_list(f"[{text}]") if text.startswith(("{", "[")) else None
    return jsonable(items[0]) if items and len(items) == 1 else text


def _label(cell: Any, labels: Sequence[Any]) -> Any:
    """Returns the label that a cell spells, whatever its case and spacing, or None."""
    text = cell_text(cell).strip()
    for same in (
        cell_text,
        comparable,
        lambda value: fold(cell_text(value)),
        without_leading_zeros,
    ):
        wanted = same(text)
        if len(found := [label for label in labels if same(label) == wanted]) == 1:
            return found[0]
    return None


def _items(cell: Any, type_: ValueType) -> list[Any]:
    """Splits a list as JSON, pandas or a person writes it."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [cell]
    if _label(text := cell.strip(), type_.labels) is not None:
        return [text]
    if (items := as_list(text)) is not None:
        return items
    if fold(text) == "none":  # In a table with no marks, an empty cell says nothing.
        return []
    if text.startswith("{"):
        return as_list(f"[{text}]") or [text]
    text = text[1:-1] if text[0] + text[-1] == "[]" else text
    has_decimal_commas = type_.kind == "number" and ";" in text
    pieces = re.split(r"([;\n])" if has_decimal_commas else r"([,;\n])", text)
    return [item.strip() for item in _rejoined(pieces, type_.labels) if item.strip()]


def _rejoined(pieces: list[str], labels: Sequence[Any]) -> Iterator[str]:
    """Joins the pieces of a label that has a comma in it. Every second piece is a separator."""
    longest = max((len(re.split(r"([,;\n])", cell_text(label))) for label in labels), default=1)
    start = 0
    while start < len(pieces):
        runs = (pieces[start : start + size] for size in range(longest, 1, -2))
        labelled = (run for run in runs if _label("".join(run), labels) is not None)
        yield "".join(run := next(labelled, pieces[start : start + 1]))
        start += len(run) + 1


@functools.lru_cache(maxsize=1024)
def _amount_in(text: str) -> _Amount | None:
    """Returns None unless the text is a number, with a currency or without."""
    if len(text) > _LONGEST_NUMBER:
        return None
    text = " ".join(unicodedata.normalize("NFKC", text).split()) if _is_plain(text) else ""
    text = text.replace("\u2212", "-").replace("\u2013", "-").replace("\u2019", "'")
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text  # As accountants write it.
    if not (match := _AMOUNT.fullmatch(text)):
        return None
    sign, readings = match["sign"] + match["inner_sign"] + match["last_sign"], {}
    for mark, pattern in _DIGITS.items() if len(sign) < 2 else ():
        if digits := pattern.fullmatch(match["digits"]):
            number = sign + (re.sub(r"\D", "", digits["whole"]) or "0")
            rest = f".{digits['fraction']}" if digits["fraction"] else ""
            rest += match["exponent"] or ""
            readings[mark] = decimal.Decimal(number + rest) if rest else int(number)
    return _Amount(readings, match["before"] or match["after"] or "") if readings else None


def _is_plain(text: str) -> bool:
    """Whether a text has no power or fraction, which would otherwise pass for more digits."""
    return text.isascii() or all(unicodedata.category(char) != "No" for char in text)


def _is_plainly_a_number(text: str) -> bool:
    """For a column of no known type, in which `02134` is a code and `(1)` may be a choice."""
    return bool(_amount_in(text)) and not (
        _CODE.fullmatch(text) or text[0] == "(" or text[-1] == "-"
    )


def _number(text: str, kind: Kind, column: ColumnSurvey, *, is_typed: bool) -> Any:
    if not (amount := _amount_in(text)):
        raise ValueError(f"{brief(text)} is not a number.")
    readings = amount.readings
    if len(set(readings.values())) == 1 or not is_typed:
        return next(iter(readings.values()))
    may_be_ours = column.is_copy and "." in text and "," in column.decimal_marks
    if len(column.decimal_marks) == 1 and not may_be_ours:
        return readings[next(iter(column.decimal_marks))]
    # With nothing to go by, a point is read as JSON has it, and a whole number has no decimals.
    if not (column.decimal_marks or column.has_semicolons or (kind == "number" and "," in text)):
        return readings["."]
    small, large = sorted(map(decimal.Decimal, readings.values()), key=decimal.Decimal.copy_abs)
    raise ValueError(
        f"{brief(text)} could be {small.normalize():f} or {large}, and the rest of its column "
        f"does not tell. Write {small}0 or {large}, or use one decimal mark throughout."
    )


def _date(text: str, kind: Kind, column: ColumnSurvey) -> str:
    """Returns a date or a moment as ISO text. A date may be given as its midnight."""
    with contextlib.suppress(ValueError):
        if kind == "moment" and text[10:11] == "T":
            datetime.datetime.fromisoformat(text)
            return text
    if (moment := _moment(text, column)) is None:
        raise ValueError(f"{brief(text)} is not a date that can be read. Write it as 2024-02-13.")
    is_date = kind == "date" and moment.time() == datetime.time()
    return (moment.date() if is_date else moment).isoformat()


def _moment(text: str, column: ColumnSurvey) -> datetime.datetime | None:
    if match := _LOCAL_DATE.fullmatch(text):
        first, second, year = map(int, match.groups()[:3])
        is_open = first != second and max(first, second) <= 12
        if is_open and len(column.day_first) != 1:
            raise ValueError(
                f"{brief(text)} could have the day or the month first, and the rest of its column "
                "does not tell. Write it as 2024-02-13."
            )
        is_day_first = True in column.day_first if is_open else first > 12
        day, month = (first, second) if is_day_first else (second, first)
    elif match := _YEAR_FIRST_DATE.fullmatch(text):
        year, month, day = map(int, match.groups()[:3])
    else:
        return _parsed(" ".join(re.split(r"[\s,.-]+", text)), _NAMED_MONTHS)
    time = _clock(match[4] or "00:00")
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{time}")
    return None


def _clock(text: str) -> str:
    """Returns a time such as 1:30 PM as ISO text. Any other text stays as it is."""
    return clock.time().isoformat() if (clock := _parsed(text, _TIMES)) else text


def _parsed(text: str, forms: Sequence[str]) -> datetime.datetime | None:
    for form in forms:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(text, form)
    return None
