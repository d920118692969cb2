"""Which NVIDIA GPUs this process may use."""

import functools
import glob
import os
import shutil
import subprocess

from beam_vllm.engines import Gpu

# Dataflow mounts the driver's tools here, off the PATH.
_DRIVER_TOOLS = "/usr/local/nvidia/bin"


def visible_gpus() -> tuple[str, ...]:
    """Their indexes on this machine, in the order that CUDA_VISIBLE_DEVICES gives."""
    present = present_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return tuple(present)
    visible: list[str] = []
    for name in (part.strip() for part in chosen.split(",")):
        if name.isdecimal():
            name = str(int(name))
        elif name.startswith("GPU-"):
            start = "GPU-" + name.removeprefix("GPU-").lower()
            name = next((i for i, gpu in present.items() if gpu.uuid.startswith(start)), name)
        unlisted = not present and (name.isdigit() or name.startswith("GPU-"))
        if name in visible or not (name in present or unlisted or name.startswith("MIG-")):
            break  # CUDA ignores everything from the first bad entry on.
        visible.append(name)
    return tuple(visible)


def present_gpus() -> dict[str, Gpu]:
    """All on this machine, by index."""
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), _DRIVER_TOOLS])
    program = shutil.which("nvidia-smi", path=search)
    listed = _listed_by(program) if program else {}
    return listed or {str(index): Gpu() for index in range(len(glob.glob("/dev/nvidia[0-9]*")))}


@functools.cache  # It can take seconds, and every new DoFn asks.
def _listed_by(program: str) -> dict[str, Gpu]:
    argv = [program, "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    gpus = {}
    for line in listing.splitlines():
        index, uuid, name, mebibytes, *_ = (*map(str.strip, line.split(",")), "", "", "")
        if index.isdigit():  # Memory is "[N/A]" where the GPU shares the CPU's.
            gpus[index] = Gpu(uuid, name, int(mebibytes) / 1024 if mebibytes.isdigit() else 0)
    return gpus
