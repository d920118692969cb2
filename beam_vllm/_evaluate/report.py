"""An evaluation in words, and as HTML. The page has no script."""

import dataclasses
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from beam_vllm._evaluate.charts import confidence_charts, confusion_matrix, short
from beam_vllm._evaluate.scores import Score

_FEW, _ROWS_FOR_A_CHART = 3, 30
_STYLE = """<style>
.bv{font:14px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;padding:8px 24px}
.bv h2{border-top:1px solid #ccd3dc;padding-top:14px}.bv h3{margin:14px 0 6px;font-size:14px}
.bv p{margin:4px 0}.bv section{display:flex;flex-wrap:wrap;gap:0 36px;align-items:start}
.bv figure{margin:0;max-width:100%;overflow-x:auto}.bv table{border-collapse:collapse}
.bv td,.bv th{padding:3px 16px 3px 0;text-align:left;vertical-align:top;max-width:46em;
border-bottom:1px solid #e4e8ee;white-space:pre-wrap;overflow-wrap:break-word}
.bv svg{font-size:11px;max-width:100%;height:auto}.bv circle{fill:#2563b0;fill-opacity:.75}
.bv polyline{fill:none;stroke:#2563b0;stroke-width:2}.bv .grid{stroke:#e4e8ee;stroke-width:1}
.bv article{display:flex;flex-wrap:wrap;gap:8px 28px;border-top:1px solid #ccd3dc;padding:10px 0}
.bv article>div{flex:1 1 24em;max-height:15em;overflow:auto;white-space:pre-wrap;font-size:12px;
background:#f4f6f9;padding:6px 10px}.bv article>figure{flex:2 1 34em}.bv article table{width:100%;
table-layout:fixed}.bv article th:first-child{width:9em}.bv .wrong{background:#fde7e2}
.bv .aim{stroke:#b4432f;stroke-width:1;stroke-dasharray:4}</style>"""


@dataclasses.dataclass(repr=False)
class Evaluation:
    """Prints as a summary, and shows as a report in a notebook."""

    scores: list[Score]
    gold: list[str]
    answer: list[str]
    target: float
    without_gold: int
    unpaired: int  # The most rows of any one table that found no partner.
    warnings: list[str]
    unmatched_gold: int = 0  # The rows of `gold_table` that match no row.
    corrected: int = 0  # The rows that were left out, as they have only a person's answer.

    def __repr__(self) -> str:
        return _summary(self)

    def _repr_html_(self) -> str:
        return _fragment(self)

    def to_html(self) -> str:
        """The report, as a whole page that needs no network."""
        return _page(self)


def _overview(result: Evaluation) -> list[list[str]]:
    figure = "Accuracy" if result.gold else "Agreement"
    rows = [["Table", figure, "95% interval", "Tokens a row", "Against the first"]]
    for table in result.scores:
        tokens = " + ".join(f"{count:,.0f}" for count in table.tokens.values())
        if table.versus_first is None and not result.gold:
            rows.append([table.name, "the reference", "", tokens, ""])
            continue
        for score in [table, *table.fields.values()]:
            name, cost = (score.name, tokens) if score is table else (f"  {score.name}", "")
            interval = "{:.1%} to {:.1%}".format(*score.interval)
            rows.append([name, f"{score.accuracy:.1%}", interval, cost, _verdict(score)])
    return [row[: 5 if result.gold and result.scores[1:] else 4] for row in rows]


def _verdict(score: Score) -> str:
    if score.versus_first is None:
        return ""
    low, high = score.versus_first
    close = f"too close to tell on {score.rows:,} rows"
    words = "better" if low > 0 else "worse" if high < 0 else close
    return f"{words} ({low * 100:+.1f} to {high * 100:+.1f} points)"


def _preface(result: Evaluation) -> Iterator[str]:
    against = ", ".join(result.gold) or "the first table"
    yield f"Scored {', '.join(result.answer)} against {against} on {result.scores[0].rows:,} rows."
    if result.answer[1:]:
        yield "A row is right if all its fields are."
    if result.without_gold:
        lack = "no gold" if result.gold else "no answer in the first table"
        yield f"Left out {result.without_gold:,} with {lack}."
    if result.corrected:
        yield (
            f"Left out {result.corrected:,} corrected rows that have no answer of the model's. If "
            "it got those wrong, the score flatters it."
        )
    for score in result.scores:
        if score.unpaired:
            yield f"Left out {score.unpaired:,} rows of {score.name} that found no partner."


def _findings(score: Score, target: float) -> Iterator[str]:
    goal = f"{target * 100:g}%"
    if score.failed:
        yield f"Failed or gave no answer, and so counted as wrong: {score.failed:,}."
    if score.invented or score.missed:
        yield (
            f"Invented values, where the gold has none: {score.invented:,}. Missed values: "
            f"{score.missed:,}."
        )
    if score.precision is not None or score.recall is not None:
        yield f"Over items: precision {_share(score.precision)}, recall {_share(score.recall)}."
    if score.threshold is not None:
        yield (
            f"Rows with a {score.confidence_column} of {score.threshold} or more are right at "
            f"least {goal} of the time, with 95% assurance. That keeps {score.coverage:.1%} of the "
            "rows."
        )
    elif score.confidence_column:
        hope = "More rows are unlikely to help, so choose a lower target or a better prompt."
        if score.more_rows_needed:
            hope = f"Label at least {score.more_rows_needed:,} more rows before you look again."
        elif score.is_input_too_small:
            hope = "The job has too few rows to prove one."
        yield f"No threshold is sure to give {goal} on these rows. {hope}"
    if score.cascade:
        yield _cascade(score.cascade, goal)


def _cascade(cascade: dict[str, Any], goal: str) -> str:
    start = f"With {cascade['fallback']} as its fallback,"
    if cascade["threshold"] is None:
        return f"{start} no threshold is sure to give {goal} over all rows."
    text = (
        f"{start} a min_confidence of {cascade['threshold']} gives at least {goal} over all rows, "
        f"with 95% assurance, and gave {cascade['accuracy']:.1%} here. The fallback then gets "
        f"{1 - cascade['coverage']:.1%} of the rows."
    )
    cost = " On average a row costs {own:,.0f} tokens of this model and {fallback:,.0f} of that."
    return text + (cost.format_map(cascade["tokens"]) if cascade["tokens"]["own"] else "")


def _share(value: float | None) -> str:
    return "none" if value is None else f"{value:.0%}"


def _targets(score: Score) -> list[list[str]]:
    rows = [
        [f"{one['target'] * 100:g}%", str(one["threshold"]).lower(), f"{one['coverage']:.1%}"]
        for one in score.targets
    ]
    return [["Target", "Threshold", "Rows kept"], *rows]


def _fields(score: Score) -> list[list[str]]:
    """Only the columns that say something."""
    header = ["Field", "Right", "Invented", "Missed", "Item precision", "Item recall", "Threshold"]
    rows = []
    for one in score.fields.values():
        shares = ["" if share is None else f"{share:.0%}" for share in (one.precision, one.recall)]
        keeps = "" if one.threshold is None else f"{one.threshold} keeps {one.coverage:.0%}"
        right = f"{round(one.accuracy * one.rows):,} of {one.rows:,}"
        rows.append([one.name, right, f"{one.invented:,}", f"{one.missed:,}", *shares, keeps])
    used = [place for place in range(len(header)) if any(row[place] for row in rows)]
    return [[row[place] for place in used] for row in [header, *rows]]


def _judged(result: Evaluation) -> list[Score]:
    return result.scores if result.gold else result.scores[1:]


def _labels(score: Score, most: int) -> list[list[str]]:
    rows = [["Weakest labels" if score.labels[most:] else "Label", "Rows", "Precision", "Recall"]]
    for one in sorted(score.labels, key=lambda one: one["recall"] or 0)[:most]:
        shares = (
            "" if one[name] is None else f"{one[name]:.0%}" for name in ("precision", "recall")
        )
        rows.append([one["label"], f"{one['rows']:,}", *shares])
    return rows


def _confusions(score: Score, most: int) -> list[list[str]]:
    rows = [[one["gold"], one["answer"], f"{one['rows']:,}"] for one in score.confusions[:most]]
    return [["Gold", "Taken for", "Rows"], *rows]


def _wrong_rows(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    def cells(row: dict[str, Any]) -> list[str]:
        sure = "" if row["confidence"] is None else f"{row['confidence']:.3f}"
        return [*(" | ".join(row[part].values()) for part in ("gold", "answer", "input")), sure]

    width = 4 if any(row["confidence"] is not None for row in rows) else 3
    return [
        row[:width] for row in [["Gold", "Answer", "Wrong row", "Confidence"], *map(cells, rows)]
    ]


def _fields_of(row: dict[str, Any]) -> Iterator[tuple[str, str, str, bool]]:
    """Each field of a wrong row: its name, its gold, its answer, and whether that is wrong."""
    for gold, (name, answer) in zip(row["gold"].values(), row["answer"].items(), strict=True):
        yield name, gold, answer, name in row["wrong"]


def _wrong_fields(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    lines = [["Wrong row", "Field", "Gold", "Answer"]]
    for row in rows:
        wrong = [cells for *cells, is_wrong in _fields_of(row) if is_wrong]
        names = [" | ".join(row["input"].values()), *[""] * len(wrong)]
        lines += [
            [short(name, 30), *map(str, cells)] for name, cells in zip(names, wrong, strict=False)
        ]
    return lines


def _summary(result: Evaluation) -> str:
    parts = [" ".join(_preface(result)), *result.warnings, _aligned(_overview(result), 200)]
    for score in _judged(result):
        tables = [
            _fields(score),
            _targets(score),
            _labels(score, 2 * _FEW),
            _confusions(score, _FEW),
        ]
        tables.append((_wrong_fields if score.fields else _wrong_rows)(score.wrong_rows[:_FEW]))
        parts.append("\n".join([f"== {score.name}", *_findings(score, result.target)]))
        parts += [_aligned(rows, 50) for rows in tables if rows[1:]]
    return "\n\n".join(parts)


def _aligned(rows: list[list[str]], most: int) -> str:
    rows = [[short(cell, most) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _page(result: Evaluation) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Evaluation</title>'
        '<meta name="viewport" content="width=device-width"><meta http-equiv='
        """"Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{_fragment(result)}</html>"
    )


def _fragment(result: Evaluation) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in [" ".join(_preface(result)), *result.warnings]]
    parts.append(_table("", _overview(result)))
    for table in _judged(result):
        parts += [f"<h2>{escape(table.name)}</h2>", *_section(table, result.target)]
        order = ", the surest first" if table.confidence_column else ""
        if not table.fields:
            parts.append(_table(f"Wrong rows{order}", _wrong_rows(table.wrong_rows)))
        elif table.wrong_rows:
            parts += [f"<h3>Wrong rows{order}</h3>", *map(_wrong_record, table.wrong_rows)]
        for field in table.fields.values():
            if field.labels or (field.curve and field.rows >= _ROWS_FOR_A_CHART):
                title = escape(f"{table.name}: {field.name}")
                parts += [f"<h2>{title}</h2>", *_section(field, result.target)]
    # The classes stop a notebook from reading the text between two dollar signs as mathematics.
    start = '<div class="bv tex2jax_ignore mathjax_ignore"><h1>Evaluation</h1>'
    return f"{_STYLE}{start}{''.join(parts)}</div>"


def _section(score: Score, target: float) -> Iterator[str]:
    yield from (f"<p>{escape(line)}</p>" for line in _findings(score, target))
    yield "<section>"
    yield _table("Fields", _fields(score))
    yield _table("Thresholds", _targets(score))
    if not score.fields or score.rows >= _ROWS_FOR_A_CHART:
        yield from confidence_charts(score, target)
    yield confusion_matrix(score)
    yield _table("Commonest confusions", _confusions(score, 15))
    yield _table("Labels, the weakest first", _labels(score, len(score.labels)))
    yield "</section>"


def _wrong_record(row: dict[str, Any]) -> str:
    """The fields beside the input, so that each wrong one can be looked up there."""
    sure = "" if row["confidence"] is None else f", at a confidence of {row['confidence']:.2f}"
    lines = [f"<tr><th>Field</th><th>Gold</th><th>Answer{sure}</th></tr>"]
    for name, gold, answer, is_wrong in _fields_of(row):
        start = '<tr class="wrong"><td>✗ ' if is_wrong else "<tr><td>"
        lines.append(
            f"{start}{escape(name)}</td><td>{escape(gold)}</td><td>{escape(answer)}</td></tr>"
        )
    cells = "\n".join(
        f"<b>{escape(name)}</b>: {escape(text)}" for name, text in row["input"].items()
    )
    return f"<article><figure><table>{''.join(lines)}</table></figure><div>{cells}</div></article>"


def _table(title: str, rows: list[list[str]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    ]
    return f"<figure><h3>{title}</h3><table>{''.join(lines)}</table></figure>" if rows[1:] else ""
