"""Beam's portable job service on loopback, which starts an SDK process for each environment."""

import contextlib
import shlex
import subprocess
import sys
import time
from pathlib import Path

from apache_beam import Pipeline
from apache_beam.options.pipeline_options import PipelineOptions

_SDK_PROCESS = shlex.join([sys.executable, "-m", "apache_beam.runners.worker.sdk_worker_main"])


@contextlib.contextmanager
def job_service(folder):
    """Gives a function that opens a pipeline on the service."""
    port_file = folder / "port"
    module = "apache_beam.runners.portability.local_job_service_main"
    argv = [sys.executable, "-m", module, f"--port_file={port_file}"]

    def pipeline():
        flags = [
            "--runner=PortableRunner",
            f"--job_endpoint=localhost:{port_file.read_text()}",
            "--environment_type=beam:env:harness_subprocess_python:v1",
            f"--environment_config={_SDK_PROCESS}",
            "--sdk_location=container",
        ]
        return Pipeline(options=PipelineOptions(flags))

    # From the repository's root, the SDK processes can import the tests' functions.
    with subprocess.Popen(argv, cwd=Path(__file__).parents[2]) as service:
        try:
            while not port_file.exists():
                assert service.poll() is None, "the job service did not start"
                time.sleep(0.05)
            yield pipeline
        finally:
            service.terminate()
