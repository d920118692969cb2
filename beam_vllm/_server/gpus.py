"""Which NVIDIA GPUs this process may use."""

import functools
import glob
import os
import shutil
import subprocess

# Dataflow mounts the driver's tools here, off the PATH.
_DRIVER_TOOLS = "/usr/local/nvidia/bin"


def visible_gpus() -> tuple[str, ...]:
    """Their indexes on this machine, in the order that CUDA_VISIBLE_DEVICES gives."""
    present = _present()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return tuple(present)
    visible: list[str] = []
    for name in (part.strip() for part in chosen.split(",")):
        if name.startswith("GPU-"):
            name = next((index for index, uuid in present.items() if uuid.startswith(name)), name)
        unlisted = not present and (name.isdigit() or name.startswith("GPU-"))
        if name in visible or not (name in present or unlisted or name.startswith("MIG-")):
            break  # CUDA ignores everything from the first bad entry on.
        visible.append(name)
    return tuple(visible)


def _present() -> dict[str, str]:
    """The UUID, where known, for each index."""
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), _DRIVER_TOOLS])
    program = shutil.which("nvidia-smi", path=search)
    listed = _listed_by(program) if program else {}
    return listed or {str(index): "" for index in range(len(glob.glob("/dev/nvidia[0-9]*")))}


@functools.cache  # It can take seconds, and every new DoFn asks.
def _listed_by(program: str) -> dict[str, str]:
    argv = [program, "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = (line.partition(",") for line in listing.splitlines())
    return {index: uuid.strip() for index, _, uuid in rows if index.isdigit()}
