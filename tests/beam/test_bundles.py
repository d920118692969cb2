"""What runners do to bundles: they split them, retry them, and on a stream keep them small."""

import time

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, fn_runner
from apache_beam.testing import test_stream
from apache_beam.transforms import window

from beam_vllm import ConfigError, Generate, VLLMChatModelHandler
from beam_vllm.engines import Endpoint
from tests.clusters.ledger import Ledger
from tests.support import Sink, wait_until

ROWS = [f"row {number:02}" for number in range(40)]


@pytest.fixture
def handler(server):
    return VLLMChatModelHandler("m", engine=Endpoint(server.url), max_in_flight=4)


def texts(rows, handler, **keywords):
    return Sink(
        (rows | Generate(handler, **keywords)).results | beam.Map(lambda r: r.inference.text)
    )


def test_a_bundle_that_is_split_with_rows_in_flight(handler, server):
    splits = []

    def split_once(count):
        if count == len(ROWS):
            yield None  # The bundle starts.
            wait_until(lambda: server.requests)
            splits.append((yield 0.3))

    server.respond = lambda prompt: wait_until(lambda: splits) and prompt.upper()
    options = PipelineOptions([], runner="FnApiRunner", direct_running_mode="multi_threading")
    with fn_runner.split_manager("Rows", split_once), beam.Pipeline(options=options) as p:
        rows = p | beam.Create(ROWS) | "Rows" >> beam.Map(lambda row: row)
        sink = texts(rows, handler)
    assert splits[0].channel_splits, "the bundle was not split"
    assert sorted(sink.read()) == [row.upper() for row in ROWS]
    assert len(server.requests) == len(ROWS)


def test_a_bundle_that_is_run_again(handler, server, tmp_path):
    """This runner keeps the output of one attempt, and the sink comes after a shuffle."""
    with beam.Pipeline(FnApiRunner(bundle_repeat=1)) as p:
        results, _ = p | beam.Create(ROWS) | Generate(handler, checkpoint_dir=tmp_path)
        sink = Sink(results | beam.Map(lambda r: r.inference.text) | beam.combiners.ToList())
    assert len(server.requests) == 2 * len(ROWS)
    assert {tuple(sorted(rows)) for rows in sink.read()} == {tuple(row.upper() for row in ROWS)}


def stream():
    return beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True))


class NoteBundles(beam.DoFn):
    def __init__(self, ledger):
        self._ledger = ledger

    def start_bundle(self):
        self._rows = []

    def process(self, result, timestamp=beam.DoFn.TimestampParam, span=beam.DoFn.WindowParam):
        self._rows.append([result.example, float(timestamp), float(span.start)])

    def finish_bundle(self):
        if self._rows:
            self._ledger.add(sorted(self._rows), "bundles")


def test_a_streams_rows_are_gathered_and_keep_their_times(handler, tmp_path):
    events, ledger = test_stream.TestStream(), Ledger(tmp_path)
    for second, row in enumerate(ROWS[:20]):
        events.add_elements([window.TimestampedValue(row, 100 + second)])
    with stream() as p:
        rows = (
            p | events.advance_watermark_to_infinity() | beam.WindowInto(window.FixedWindows(100))
        )
        _ = (rows | Generate(handler, gather_seconds=60)).results | beam.ParDo(NoteBundles(ledger))
    bundles = ledger.values("bundles")
    assert sorted(map(len, bundles)) == [4, 16]
    assert sorted(row for bundle in bundles for row in bundle) == [
        [row, 100 + second, 100] for second, row in enumerate(ROWS[:20])
    ]


def test_gathered_rows_go_on_when_the_wait_is_over(handler, tmp_path):
    events, ledger = test_stream.TestStream().add_elements(ROWS[:3]), Ledger(tmp_path)
    events.advance_processing_time(int(time.time()) + 3600)  # This stream's clock starts at zero.
    events.add_elements(ROWS[3:5]).advance_watermark_to_infinity()
    with stream() as p:
        results, _ = p | events | Generate(handler, gather_seconds=60)
        _ = results | beam.ParDo(NoteBundles(ledger))
    assert sorted(map(len, ledger.values("bundles"))) == [2, 3]


def test_sessions_cannot_be_gathered(handler):
    rows = stream() | test_stream.TestStream() | beam.WindowInto(window.Sessions(5))
    with pytest.raises(ConfigError, match="after this step"):
        _ = rows | Generate(handler, gather_seconds=1)
