"""What leans on the internals of Beam. tests/beam/test_beam_compat.py watches them."""

import argparse
import itertools
import math
import re
import sys
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, WorkerOptions
from apache_beam.pipeline import PipelineVisitor
from apache_beam.runners.portability.fn_api_runner import worker_handlers

from beam_vllm._core import LOG, BeamVLLMError, ConfigError, describe

LOCAL_RUNNERS = ("FnApiRunner", "BundleBasedDirectRunner", "SwitchingDirectRunner")

# An annotation of a transform that gives its elements in the same order each time that it runs.
REPEATABLE = "beam_vllm:repeatable"

IMAGE_VERSIONS = {"Beam": "2.79.0", "Python": "3.12"}  # The Dockerfile's.

_VERSIONS_IN_IMAGE_NAME = {
    "Beam": re.compile(r"(?:beam-?|_sdk:)(2\.\d+\.\d+)"),
    "Python": re.compile(r"py(?:thon)?-?(3\.\d+)"),
}
_COSTLY_DOFNS = ("AskFn", "_RunInferenceDoFn")  # Those that ask a model.
_PARTITIONS_PER_THREAD = 2
_ERROR_IN_TRACEBACK = re.compile(r"^beam_vllm\.[\w.]+\.(\w+Error): ", re.MULTILINE)
_STEP_NOTE = " [while running "

# With several threads, the local runner flushes its buffers from a timer, with no lock against the
# writer, and loses the rows that are written meanwhile. With no time limit, there is no timer.
worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0


def is_local_runner(pipeline: beam.Pipeline) -> bool:
    """Such a runner holds a shuffle in memory, several times over."""
    return type(pipeline.runner).__name__ in LOCAL_RUNNERS


def is_dask(pipeline: beam.Pipeline) -> bool:
    return type(pipeline.runner).__name__ == "DaskRunner"


def check_image(pipeline: beam.Pipeline) -> None:
    """Workers of other versions than the launcher's fail every bundle, once their GPUs run."""
    image = pipeline.options.view_as(WorkerOptions).sdk_container_image
    if not image or is_local_runner(pipeline):
        return
    here = {"Beam": beam.__version__, "Python": "{}.{}".format(*sys.version_info)}
    for name, version in here.items():
        named = _VERSIONS_IN_IMAGE_NAME[name].search(image)
        if named and named[1] != version:
            raise ConfigError(
                f"The image {image} has {name} {named[1]}, and this launcher has {version}. Its "
                f"workers would refuse the job. Launch it with {name} {named[1]}."
            )
        if not named and version != IMAGE_VERSIONS[name]:
            LOG.warning(
                f"This launcher has {name} {version}, but beam-vllm's Dockerfile has "
                f"{IMAGE_VERSIONS[name]}, and workers of another version refuse the job. If "
                f"{image} has {version}, put {name.lower()}{version} in its tag."
            )


def drops_late_rows(pipeline: beam.Pipeline) -> bool:
    """Whether a batch job may have a watermark. Where it has none, holding that only costs time."""
    return type(pipeline.runner).__name__ not in ("FnApiRunner", "DaskRunner")


def runs_in_one_process(pipeline: beam.Pipeline) -> bool:
    mode = pipeline.options.view_as(DirectOptions).direct_running_mode
    return is_local_runner(pipeline) and mode != "multi_processing"


def runs_on_one_worker(pipeline: beam.Pipeline) -> bool:
    return (
        is_local_runner(pipeline)
        and pipeline.options.view_as(DirectOptions).direct_num_workers == 1
    )


def set_windowing(collection: beam.PCollection, windowing: beam.Windowing) -> None:
    """As Beam's Reshuffle does: later steps see this windowing, triggers included."""
    collection._windowing = windowing


def add_beam_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of every kind of options that has been imported."""
    parser.add_value_provider_argument = parser.add_argument  # type: ignore[attr-defined]
    for view in PipelineOptions.__subclasses__():
        view._add_argparse_args(parser)


def original_error(error: Exception) -> Exception:
    """Beam adds the step's name to an error, and from another process gives only a traceback."""
    text = str(error)
    if isinstance(error, BeamVLLMError):
        return (
            type(error)(describe(error).partition(_STEP_NOTE)[0]) if _STEP_NOTE in text else error
        )
    if ours := list(_ERROR_IN_TRACEBACK.finditer(text)):
        kind = ConfigError if ours[-1][1] in ("ConfigError", "InputError") else BeamVLLMError
        return kind(text[ours[-1].end() :].partition(_STEP_NOTE)[0].strip())
    return error


def patch_dask_runner(runner: Any) -> None:
    """Makes a Dask runner safe for a step that has two outputs and must not be repeated.

    Left alone, that runner computes only the pipeline's last branch, and says nothing of the
    others. It also computes a side input, and all that leads to it, afresh for each use. And
    it skips every Reshuffle, so that one file would stay on one worker.
    """
    make_visitor = getattr(runner, "to_dask_bag_visitor", None)
    if make_visitor is not None and not isinstance(make_visitor, _DaskTranslation):
        runner.to_dask_bag_visitor = _DaskTranslation(make_visitor)


class _DaskTranslation(PipelineVisitor):
    """Wraps the visitor by which the runner turns each step into a Dask bag."""

    def __init__(self, make_visitor: Any) -> None:
        self._make_visitor = make_visitor

    def __call__(self, *args: Any, **kwargs: Any) -> "_DaskTranslation":
        self._visitor = self._make_visitor(*args, **kwargs)
        self._consumed: set[Any] = set()
        # The runner keeps this object, and so the cluster keeps the answers that these refer to.
        self._results: list[Any] = []
        self.bags = self._visitor.bags
        return self

    def visit_transform(self, step: Any) -> None:
        import dask.bag

        sides = [side.pvalue.producer for side in step.side_inputs]
        inputs = [collection.producer for collection in step.inputs]
        fn = step.transform.fn if isinstance(step.transform, beam.ParDo) else None
        is_costly = type(fn).__name__ in _COSTLY_DOFNS
        for shared in [*sides, *inputs] if is_costly else sides:
            self.bags[shared] = self.bags[shared].persist()
        self._visitor.visit_transform(step)
        self._consumed.update(sides, inputs)
        if is_costly:
            futures = _run_on_all_workers(self.bags[step], _sizes(self.bags[inputs[0]]))
            self._results += futures
            self.bags[step] = dask.bag.from_delayed(futures)
        elif type(step.transform).__name__ in ("_Reshuffle", "_Flatten") and _is_repeatable(step):
            self._results.append(persisted := self.bags[step].persist())
            self.bags[step] = _spread(persisted)

    def leave_composite_transform(self, step: Any) -> None:
        if step.parent is not None:
            return
        import dask.bag

        ends = [bag for end, bag in self.bags.items() if end not in self._consumed]
        # The runner computes the last bag, and fetches its elements to the launcher.
        self.bags[step] = dask.bag.concat([b.map_partitions(_drop) for b in ends if b is not None])


def _sizes(bag: Any) -> list[int]:
    import dask

    return list(dask.compute(*map(dask.delayed(len), bag.to_delayed())))


def _run_on_all_workers(bag: Any, sizes: list[int]) -> list[Any]:
    """Dask takes every DoFn for a quick one, and would run them all where their input lies."""
    import dask.distributed

    client = dask.distributed.get_client()
    threads = client.nthreads()
    turns = sorted((n / count, name) for name, count in threads.items() for n in range(count))
    workers = itertools.cycle([name for _, name in turns] or [None])
    # A shuffle leaves partitions of any size, empty ones too, so the largest are dealt first.
    chosen = {place: next(workers) for place in sorted(range(len(sizes)), key=lambda n: -sizes[n])}
    return [
        client.compute(part, workers=chosen[place], allow_other_workers=bool(threads))
        for place, part in enumerate(bag.to_delayed())
    ]


def _is_repeatable(step: Any) -> bool:
    """A partition that is lost is made again, and must then split just as it did before."""
    return REPEATABLE in step.parent.annotations


def _spread(bag: Any) -> Any:
    """Cuts the partitions to about one size, a few for each of the cluster's threads."""
    import dask.bag
    import dask.distributed

    threads = sum(dask.distributed.get_client().nthreads().values())
    parts, sizes = bag.to_delayed(), _sizes(bag)
    most = max(1, math.ceil(sum(sizes) / (_PARTITIONS_PER_THREAD * max(threads, 4))))
    cuts = [
        part[start : start + most]
        for part, size in zip(parts, sizes, strict=True)
        for start in range(0, size, most)
    ]
    return dask.bag.from_delayed(cuts or parts[:1])


def _drop(partition: Any) -> list[Any]:
    return []
