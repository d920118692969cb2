"""Making Beam's Dask runner safe for a step that has two outputs and is costly to repeat.

Left alone, that runner computes only the pipeline's last branch, and says nothing of the others.
It also computes a side input, and all that leads to it, afresh for each use.
"""

from typing import Any

import apache_beam as beam
from apache_beam.pipeline import PipelineVisitor

from beam_vllm._transforms.ask import Ask


def mend(runner: Any) -> None:
    """Changes this one runner object, and only if it is a Dask runner."""
    make_visitor = getattr(runner, "to_dask_bag_visitor", None)
    if make_visitor is not None and not isinstance(make_visitor, _Translation):
        runner.to_dask_bag_visitor = _Translation(make_visitor)


class _Translation(PipelineVisitor):
    """Wraps the visitor by which the runner turns each step into a Dask bag."""

    def __init__(self, make_visitor: Any) -> None:
        self._make_visitor = make_visitor

    def __call__(self, *args: Any, **kwargs: Any) -> "_Translation":
        self._visitor = self._make_visitor(*args, **kwargs)
        self._consumed: set[Any] = set()
        # The runner keeps this object, and so the cluster keeps the answers that these refer to.
        self.bags = self._visitor.bags
        return self

    def visit_transform(self, step: Any) -> None:
        sides = [side.pvalue.producer for side in step.side_inputs]
        for side in sides:
            self.bags[side] = self.bags[side].persist()
        self._visitor.visit_transform(step)
        self._consumed.update(sides, (collection.producer for collection in step.inputs))
        if isinstance(step.transform, beam.ParDo) and isinstance(step.transform.fn, Ask):
            self.bags[step] = self.bags[step].persist()

    def leave_composite_transform(self, step: Any) -> None:
        if step.parent is not None:
            return
        import dask.bag

        ends = [bag for end, bag in self.bags.items() if end not in self._consumed]
        # The runner computes the last bag, and fetches its elements to the launcher.
        self.bags[step] = dask.bag.concat([b.map_partitions(_drop) for b in ends if b is not None])


def _drop(partition: Any) -> list[Any]:
    return []
