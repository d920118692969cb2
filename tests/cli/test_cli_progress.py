"""The time left, from counts that are fed in by hand: a real run's would depend on the clock."""

from beam_vllm._cli.console import _ProgressLine
from beam_vllm._tables.display import Progress


def test_no_time_left_is_given_while_most_rows_come_from_the_checkpoint():
    counts = [(100, 1), (200, 2), (300, 101)]
    steps = (Progress(rows=rows, asked=asked) for rows, asked in counts)
    line = _ProgressLine(steps.__next__, total=1000)
    first, second, third = (line.describe()[0] for _ in counts)
    assert [first, second] == ["100/1,000 rows", "200/1,000 rows"]
    assert third.endswith(" left")
