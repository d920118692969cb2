"""A Dask cluster of two worker processes on loopback."""

import contextlib

import distributed
from apache_beam import Pipeline
from apache_beam.options.pipeline_options import PipelineOptions

RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"


@contextlib.contextmanager
def two_workers():
    """Gives a function that opens a pipeline on the cluster."""
    # With no host named, Dask probes a public address to learn its own.
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
    )

    @contextlib.contextmanager
    def pipeline(partitions=4):
        flags = [
            f"--runner={RUNNER}",
            f"--dask_client_address={cluster.scheduler_address}",
            f"--dask_npartitions={partitions}",
        ]
        try:
            with Pipeline(options=PipelineOptions(flags)) as opened:
                yield opened
        finally:
            # Beam leaves its client open.
            with contextlib.suppress(ValueError):
                distributed.default_client().close()

    with cluster:
        yield pipeline
