"""Readings as a table and a chart."""

import statistics
from dataclasses import dataclass
from typing import Any

from benchmarks.suites import Comparison

# Greedy decoding on a real engine can differ in a few tokens with what shares the batch.
_TOKEN_TOLERANCE = 0.03


@dataclass(frozen=True)
class Line:
    comparison: Comparison
    label: str
    readings: list[dict[str, Any]]  # One for each round.
    baselines: list[dict[str, Any]]

    @property
    def engine(self) -> str:
        return "simulated" if self.comparison.load.simulated else "real vLLM"

    @property
    def finished(self) -> bool:
        return all(self.readings + self.baselines)

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.readings, self.baselines, strict=True)
        return [own["tokens_per_second"] / base["tokens_per_second"] for own, base in pairs]

    @property
    def did_the_same_work(self) -> bool:
        return all(
            own["rows"] == self.comparison.load.rows
            and own["prompt_tokens"] == base["prompt_tokens"]
            and abs(own["tokens"] / base["tokens"] - 1) <= _TOKEN_TOLERANCE
            for own, base in zip(self.readings, self.baselines, strict=True)
        )

    def median(self, name: str) -> float | None:
        values = [reading[name] for reading in self.readings]
        return None if None in values else statistics.median(values)


def table(lines: list[Line]) -> str:
    columns = list(dict.fromkeys(name for line in lines for name in line.comparison.columns))
    head = ["Engine", "Load", "Contender", "Tokens/s", "Of baseline", "Range", "Same work"]
    rows = [[*head, *columns]]
    for line in lines:
        row = [line.engine, line.comparison.name, line.label]
        if not line.finished:
            rows.append([*row, "failed", *[""] * (len(rows[0]) - 4)])
            continue
        ratios = line.ratios
        row += [_number(line.median("tokens_per_second")), f"{statistics.median(ratios):.1%}"]
        row += [
            f"{min(ratios):.1%} to {max(ratios):.1%}",
            "yes" if line.did_the_same_work else "NO",
        ]
        shown = line.comparison.columns
        rows.append(row + [_number(line.median(name)) if name in shown else "" for name in columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def chart(lines: list[Line], path: str) -> None:
    from matplotlib import pyplot

    panels: dict[str, list[Line]] = {}
    for line in lines:
        model = "" if line.comparison.load.simulated else f", {line.comparison.load.model}"
        panels.setdefault(f"{line.comparison.name}: {line.engine}{model}", []).append(line)
    labels = list(dict.fromkeys(line.label for line in lines))[::-1]
    size = (2 + 4.2 * len(panels), 1.1 + 0.26 * len(labels))
    figure, axes = pyplot.subplots(1, len(panels), sharey=True, figsize=size, squeeze=False)
    for axis, (title, shown) in zip(axes[0], panels.items(), strict=True):
        for line in shown:
            _draw_bar(axis, labels.index(line.label), line)
        axis.set_yticks(range(len(labels)), labels, fontsize=9)
        axis.set_title(title.replace(", ", ",\n"), fontsize=9)
        axis.set_xlabel("tokens/s as % of a saturated client: median and range", fontsize=9)
        axis.margins(x=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def _draw_bar(axis: Any, place: int, line: Line) -> None:
    shares = [100 * ratio for ratio in line.ratios]
    median = statistics.median(shares)
    bar = axis.barh(
        place,
        median,
        xerr=[[median - min(shares)], [max(shares) - median]],
        color="#1f6feb" if line.label.startswith(("Generate", "RunInference")) else "#aab",
        error_kw={"elinewidth": 0.8},
    )
    axis.bar_label(bar, fmt=" %.0f%%", fontsize=9)
