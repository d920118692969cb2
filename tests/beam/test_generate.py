"""Generate: each row once, in its own window, with its own fault."""

import collections
import threading
import time

import apache_beam as beam
import pydantic
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.transforms import window
from apache_beam.utils.windowed_value import PaneInfo, PaneInfoTiming, WindowedValue

from beam_vllm import ConfigError, Generate, Request, RowError, VLLMChatModelHandler
from beam_vllm.testing import FakeEngine
from tests.scripted import answer_to
from tests.support import Sink, finish, generate, pipeline, wait_until


def streaming_pipeline():
    flags = ["--runner=BundleBasedDirectRunner", "--streaming"]
    return beam.Pipeline(options=PipelineOptions(flags))


def placed(
    element,
    time=beam.DoFn.TimestampParam,
    window=beam.DoFn.WindowParam,
    pane=beam.DoFn.PaneInfoParam,
):
    return getattr(element, "example", element), time.micros, str(window), pane.index, pane.timing


def test_each_rows_fault_is_its_own(completions):
    def request_fn(row):
        return 1 / 0 if row == "raise" else "\ud800" if row == "surrogate" else row

    bad = ["E400", "", None, 7, b"bytes", {"a": 1}, ["a", "b"], "surrogate", "raise"]
    run = generate(["a", "a", *bad, [1, 2, 3]], completions(), request_fn=request_fn)
    assert sorted(r.inference.text for r in run.results) == list(map(answer_to, ["1 2 3", *"aa"]))
    assert sorted(repr(f.example) for f in run.failures) == sorted(map(repr, bad))
    assert {failure.kind for failure in run.failures} == {"invalid_request"}
    messages = {repr(failure.example): failure.message for failure in run.failures}
    assert "request_fn raised ZeroDivisionError" in messages["'raise'"]
    assert "not valid Unicode" in messages["'surrogate'"]


@pytest.mark.parametrize("regrouping", ["none", "prefix", "resume"])
@pytest.mark.parametrize("windows", [window.SlidingWindows(6, 2), window.Sessions(3), None])
def test_timestamps_and_windows_survive(completions, tmp_path, windows, regrouping):
    rows = ["E400" if i % 50 == 7 else f"row {i}" for i in range(200)]
    keywords = {"group_by_prefix": regrouping == "prefix"}
    if regrouping == "resume":
        keywords["checkpoint_dir"] = tmp_path / "saved"
        generate(rows[::2], completions(), **keywords)
    with pipeline() as p:
        timed = p | beam.Create(enumerate(rows))
        timed |= beam.MapTuple(lambda i, row: window.TimestampedValue(row, i + i // 10 * 5))
        timed = timed | beam.WindowInto(windows) if windows else timed
        output = timed | Generate(completions(max_in_flight=4), **keywords)
        both = (output.results, output.failures) | beam.Flatten()
        sinks = [Sink(c | f"Place{i}" >> beam.Map(placed)) for i, c in enumerate([timed, both])]
        counts = [
            Sink(c | f"Key{i}" >> beam.WithKeys(0) | f"Count{i}" >> beam.combiners.Count.PerKey())
            for i, c in enumerate([timed, both])
        ]
    assert collections.Counter(sinks[0].read()) == collections.Counter(sinks[1].read())
    assert sorted(counts[0].read()) == sorted(counts[1].read())


@pytest.mark.parametrize("group_by_prefix", [False, True])
def test_panes_survive_in_a_stream(completions, group_by_prefix):
    def in_pane(row):
        pane = PaneInfo(row == "a", False, PaneInfoTiming.EARLY, "ab".index(row), -1)
        yield WindowedValue(row, 3, [window.IntervalWindow(0, 10)], pane)

    stream = Stream().add_elements(["a", "b"]).advance_watermark_to_infinity()
    with streaming_pipeline() as p:
        fired = p | stream | beam.WindowInto(window.FixedWindows(10)) | beam.FlatMap(in_pane)
        results, _ = fired | Generate(completions(), group_by_prefix=group_by_prefix)
        sinks = Sink(fired | "In" >> beam.Map(placed)), Sink(results | "Out" >> beam.Map(placed))
    before, after = (sorted(sink.read()) for sink in sinks)
    assert after == before
    assert [pane_index for *_, pane_index, _ in after] == [0, 1]


@pytest.mark.parametrize("group_by_prefix", [False, True])
def test_a_lone_element_is_answered_before_the_next_comes(completions, tmp_path, group_by_prefix):
    answered = tmp_path / "answered"

    def hold_back_the_second(row):
        if row == "second":
            wait_until(answered.exists)
        return row

    stream = Stream().add_elements(["first"]).advance_watermark_to(1).add_elements(["second"])
    with streaming_pipeline() as p:
        rows = p | stream.advance_watermark_to_infinity() | beam.Map(hold_back_the_second)
        results, _ = rows | Generate(completions(), group_by_prefix=group_by_prefix)
        _ = results | beam.Map(lambda _: answered.touch())
        sink = Sink(results)
    assert sorted(result.example for result in sink.read()) == ["first", "second"]


def test_outputs_survive_a_shuffle_even_with_a_local_schema():
    class Inner(pydantic.BaseModel):
        stars: int

    class Rating(pydantic.BaseModel):
        inner: Inner

    p = pipeline()
    rows = p | beam.Create(['{"inner": {"stars": 4}}', "{}"])
    handler = VLLMChatModelHandler("m", engine=FakeEngine())
    results, failures = (
        rows | beam.Map(lambda text: Request(text, schema=Rating)) | Generate(handler)
    )
    stars = results | "A" >> beam.Reshuffle() | beam.Map(lambda r: r.inference.parsed.inner.stars)
    run = finish(p, stars, failures | "B" >> beam.Reshuffle())
    assert run.results == [4]
    assert [(f.example.prompt, f.kind, f.raw) for f in run.failures] == [
        ("{}", "invalid_output", "{}")
    ]


def test_reading_stops_while_the_engine_is_full(completions, script, tmp_path):
    def release_once_blocked():
        wait_until(lambda: len(script.asked()) == 8)
        time.sleep(0.5)  # No event marks that nothing more is read.
        (tmp_path / "rows read").write_text(str(len((tmp_path / "read").read_text())))
        script.release_waiting()

    def request_fn(row):
        with open(tmp_path / "read", "a") as read:
            read.write(".")
        return f"WAIT {row}"

    watcher = threading.Thread(target=release_once_blocked)
    watcher.start()
    run = generate(range(500), completions(max_in_flight=8), request_fn=request_fn)
    watcher.join()
    assert len(run.results) == 500
    assert int((tmp_path / "rows read").read_text()) < 200


def test_the_first_hundred_failures_stop_the_job(completions):
    with pytest.raises(RowError, match=r"first 100 rows all failed.*too long"):
        generate([f"E400 {i}" for i in range(100)] + ["fine"] * 50, completions())


def test_quick_failures_that_overtake_an_answer_do_not(completions, script):
    def request_fn(row):
        if row == 299:
            script.release_waiting()
        return "WAIT" if row == 0 else None

    run = generate(range(300), completions(), request_fn=request_fn)
    assert (len(run.results), len(run.failures)) == (1, 299)


def test_max_failure_ratio_replaces_that_rule(completions):
    rows = [None] * 120 + ["fine"] * 80
    run = generate(rows, completions(), p=pipeline(2), max_failure_ratio=0.6)
    assert len(run.failures) == 120
    with pytest.raises(Exception, match=r"120 of 200 rows failed.*max_failure_ratio=0\.59"):
        generate(rows, completions(), p=pipeline(2), max_failure_ratio=0.59)


def test_max_failure_ratio_in_a_stream_is_a_running_one(completions):
    stream = Stream().add_elements(["fine", ""] * 60).advance_watermark_to_infinity()
    with pytest.raises(RowError, match="max_failure_ratio"), streaming_pipeline() as p:
        _ = p | stream | Generate(completions(), max_failure_ratio=0.1)


def test_metrics_are_exact(completions):
    rows = ["a", "b c d e f", "E500 ONCE", "E400", None]
    run = generate(rows, completions(), inference_args={"max_tokens": 4})
    assert run.counters == {
        "rows": 5,
        "failures_invalid_request": 2,
        "prompt_tokens": 1 + 5 + 2,
        "completion_tokens": 3 + 4 + 4,
        "truncated_answers": 1,
        "retries": 1,
    }
    assert run.latencies == 4


@pytest.mark.parametrize(("temperature", "asked"), [(0, 1), (0.7, 20), (None, 20)])
def test_only_greedy_twins_are_asked_once(completions, script, temperature, asked):
    def request_fn(row):
        if row == 20:
            wait_until(lambda: len(script.asked()) >= asked)
            script.release_waiting()
            return None
        return Request("WAIT RANDOM", temperature=temperature)

    run = generate(range(21), completions(), request_fn=request_fn)
    assert sorted(result.example for result in run.results) == list(range(20))
    assert len(script.asked()) == len(set(run.texts.values())) == asked
    assert run.counters["merged_rows"] == 20 - asked
    assert run.counters["completion_tokens"] == asked


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"max_failure_ratio": 5}, "from 0 to 1"),
        ({"request_fn": "text"}, "must be a function"),
        ({"checkpoint_dir": ""}, "checkpoint_dir"),
        ({"checkpoint_dir": __file__}, "is a file"),
    ],
)
def test_bad_arguments_are_refused_at_once(completions, keywords, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Generate(completions(), **keywords)


def test_a_wrapped_handler_is_refused(completions):
    with pytest.raises(ConfigError, match="request_fn"):
        Generate(KeyedModelHandler(completions()))


def test_a_stream_with_a_checkpoint_is_refused(completions, tmp_path):
    rows = streaming_pipeline() | Stream().add_elements(["a"]) | beam.Map(str)
    with pytest.raises(ConfigError, match="needs bounded input"):
        _ = rows | Generate(completions(), checkpoint_dir=tmp_path)
