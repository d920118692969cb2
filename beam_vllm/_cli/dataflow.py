"""Catches the usual mistakes before a Dataflow job is submitted, and sets its defaults."""

import argparse
import logging
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions

from beam_vllm import engines
from beam_vllm._filesystems import is_local
from beam_vllm._types import ConfigError
from beam_vllm.engines import Engine

_LOG = logging.getLogger("beam_vllm")

# Batch bundles are small, and each drains at its end. Other threads keep the engine full meanwhile.
HARNESS_THREADS = 4

_MIN_DISK_GB = 50
_ACCELERATOR_FLAG = (
    '--dataflow_service_options="worker_accelerator=type:nvidia-l4;count:1;'
    'install-nvidia-driver:latest"'
)
_WAYS_TO_INSTALL = ("sdk_container_image", "requirements_file", "extra_packages", "setup_file")


def prepare(args: argparse.Namespace, engine: Engine, options: PipelineOptions) -> None:
    """Opens no file, and reports all mistakes at once."""
    values = options.get_all_options()
    problems = [*_local_paths(args, values), *_worker_problems(engine, values)]
    if problems:
        raise ConfigError("\n  - ".join(["This job would fail on Dataflow:", *problems]))
    if not isinstance(engine, engines.Endpoint) and (values["disk_size_gb"] or 0) < _MIN_DISK_GB:
        _LOG.warning(
            "The image and the model may not fit the workers' disks. Set --disk_size_gb to %d or "
            "more.",
            _MIN_DISK_GB,
        )
    debug = options.view_as(DebugOptions)
    if debug.number_of_worker_harness_threads is None:
        debug.number_of_worker_harness_threads = HARNESS_THREADS


def _local_paths(args: argparse.Namespace, values: dict[str, Any]) -> Iterator[str]:
    shared = [
        *(("input", path) for path in args.input),
        ("output", args.output),
        # A template that starts with a column may be remote, and an absolute one in the image.
        *(("image", path) for path in args.image or () if not path.startswith(("{", "/"))),
        ("checkpoint_dir", args.checkpoint_dir),
        *((flag, values[flag]) for flag in ("temp_location", "staging_location")),
    ]
    for flag, path in shared:
        if path and is_local(path):
            yield f"--{flag} {path} is on this machine, which workers cannot reach. Use gs://."
    for flag in ("model", "adapter", "chat_template"):
        path = getattr(args, flag)
        if not path or not os.path.exists(path):
            continue
        if os.path.isabs(path):
            _LOG.warning("--%s %s must also exist in the container image.", flag, path)
        else:
            yield (
                f"--{flag} {path} is on this machine, which workers cannot reach. Give a "
                "remote name, or an absolute path in the container image."
            )


def _worker_problems(engine: Engine, values: dict[str, Any]) -> Iterator[str]:
    if isinstance(engine, engines.Endpoint):
        if urlsplit(engine.base_url).hostname in ("localhost", "127.0.0.1", "::1"):
            yield f"--engine {engine.base_url} is on this machine, which workers cannot reach."
        if not any(values[flag] for flag in _WAYS_TO_INSTALL):
            yield "Workers need this package. Set --sdk_container_image or --requirements_file."
        return
    if not values["sdk_container_image"]:
        yield "Beam's default image has no engine. Build one, and set --sdk_container_image."
    requests = [
        *(values["dataflow_service_options"] or ()),
        *(values["experiments"] or ()),
        *(values["resource_hints"] or ()),
    ]
    accelerators = [request for request in requests if "accelerator=" in request]
    may_run_on_cpus = isinstance(engine, engines.LlamaCpp | engines.Command)
    if not accelerators and not may_run_on_cpus:
        yield f"Workers would have no GPU. Add {_ACCELERATOR_FLAG}."
    if any("type:nvidia" in one and "install-nvidia-driver" not in one for one in accelerators):
        yield f"Workers would have no GPU driver. Write {_ACCELERATOR_FLAG}, with its quotes."
    if values["resource_hints"] and any("worker_accelerator=" in one for one in accelerators):
        yield "Resource hints cannot be combined with worker_accelerator. Remove one of them."
