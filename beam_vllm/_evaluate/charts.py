"""An evaluation's charts, as inline SVG."""

import collections
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from beam_vllm._evaluate.scores import Score

_OTHER_ANSWERS = 10


def short(text: str, most: int) -> str:
    text = " ".join(text.splitlines())
    return text if len(text) <= most else text[: most - 1] + "…"


def _figure(title: str, width: float, height: float, shapes: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<figure><h3>{title}</h3><svg role="img" {size}>{"".join(shapes)}</svg></figure>'


def _text(x: float, y: float, text: str, anchor: str = "middle", turn: int = 0) -> str:
    place = f'transform="translate({x} {y}) rotate({turn})" dy=".35em" text-anchor="{anchor}"'
    return f"<text {place}>{escape(text)}</text>"


def _line(points: Iterable[tuple[float, float]], kind: str = "") -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def confidence_charts(score: Score, target: float) -> Iterator[str]:
    if not score.curve:
        return
    curve = [(one["coverage"], one["accuracy"], 1.5) for one in score.curve]
    aims = [[(0.0, target), (1.0, target)]]
    aims += [[(score.coverage, 0.0), (score.coverage, 1.0)]] if score.coverage else []
    floor = min(0.8, min(target, *(y for _, y, _ in curve)) * 5 // 1 / 5)
    yield _chart("Accuracy against coverage", "Rows kept, the surest first", curve, aims, floor)
    dots = [
        (one["confidence"], one["accuracy"], 2 + 9 * (one["rows"] / score.rows) ** 0.5)
        for one in score.calibration
    ]
    yield _chart("Calibration", "Confidence", dots, [[(0, 0), (1, 1)]], 0)


def _chart(title: str, x_name: str, dots: list[Any], aims: list[Any], floor: float) -> str:
    """Both axes end at 100%, and accuracy starts at `floor`. A dot is (x, y, radius)."""

    def at(x: float, y: float) -> tuple[float, float]:
        return round(54 + 250 * x, 1), round(212 - 200 * max(0, y - floor) / (1 - floor), 1)

    shapes = [_text(179, 244, x_name), _text(8, 112, "Accuracy", turn=-90)]
    for x in (0, 0.25, 0.5, 0.75, 1):
        y = floor + x * (1 - floor)
        shapes += [_line([at(0, y), at(1, y)], "grid"), _text(48, at(0, y)[1], f"{y:.0%}", "end")]
        shapes += [_line([at(x, 0), at(x, 1)], "grid"), _text(at(x, 0)[0], 226, f"{x:.0%}")]
    shapes += [_line((at(*point) for point in aim), "aim") for aim in aims]
    shapes.append(_line(at(x, y) for x, y, _ in dots))
    shapes += ['<circle cx="{}" cy="{}" r="{:.1f}"/>'.format(*at(x, y), r) for x, y, r in dots]
    return _figure(title, 324, 254, shapes)


def confusion_matrix(score: Score) -> str:
    """Each cell is shaded by its share of the gold label's rows."""
    if score.precision is not None or score.recall is not None:  # A list's items have no partners.
        return ""
    totals = {one["label"]: one["rows"] for one in score.labels}
    strays = dict.fromkeys(one["answer"] for one in score.confusions if one["answer"] not in totals)
    answers = [*totals, *list(strays)[:_OTHER_ANSWERS]]
    answers += ["(other)"] if len(strays) > _OTHER_ANSWERS and "(other)" not in answers else []
    counts = collections.Counter({(label, label): rows for label, rows in totals.items()})
    for one in score.confusions:
        counts[one["gold"], one["answer"] if one["answer"] in answers else "(other)"] += one["rows"]
        counts[one["gold"], one["gold"]] -= one["rows"]
    side = max(13, min(64, 260 // max(1, len(answers))))
    edge = 12 + 6.5 * min(32, max(map(len, answers), default=0))
    starts, shapes = {label: edge + side * n for n, label in enumerate(answers)}, []
    for label, start in starts.items():
        shapes.append(_text(start + side / 2, edge - 6, short(label, 32), "start", -90))
        if label in totals:
            shapes.append(_text(edge - 6, start + side / 2, short(label, 32), "end"))
            shapes.append(
                _line([(edge, start + side), (edge + side * len(answers), start + side)], "grid")
            )
    for (gold, answer), rows in (+counts).items():
        x, y, colour = starts[answer], starts[gold], "#4a90e2" if gold == answer else "#e8684a"
        fits = len(str(rows)) * 6 < side
        shapes.append(
            f"<g><title>{escape(f'{gold}, answered {answer}: {rows:,}')}</title>"
            f'<rect x="{x}" y="{y}" width="{side}" height="{side}" fill="{colour}" '
            f'opacity="{0.15 + 0.85 * rows / totals[gold]:.2f}"/>'
            f"{_text(x + side / 2, y + side / 2, str(rows)) if fits else ''}</g>"
        )
    size = edge + side * len(answers), edge + side * len(totals) + 1
    return _figure("Confusion matrix: gold down, answers across", *size, shapes) if totals else ""
