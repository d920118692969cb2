"""`beam-vllm status` and `beam-vllm stop`."""

import time

from beam_vllm._server import Folder, running_servers

_STOP_SECONDS = 30


def status() -> None:
    folders = running_servers()
    for folder in folders:
        print(f"{folder.read().model}: {_describe(folder)}. Its log is {folder.log}")
    if not folders:
        print("No server is running.")


def stop() -> None:
    """A supervisor ends its engine by itself, once nothing keeps that warm."""
    folders = running_servers()
    idle = [folder for folder in folders if not folder.has_users()]
    for folder in idle:
        folder.keep_warm.unlink(missing_ok=True)
    deadline = time.monotonic() + _STOP_SECONDS
    for folder in folders:
        while folder in idle and folder.is_supervised() and time.monotonic() < deadline:
            time.sleep(0.05)
        model = folder.read().model
        print(
            f"{model} is in use, so it keeps running."
            if folder.is_supervised()
            else f"Stopped {model}."
        )
    if not folders:
        print("No server is running.")


def _describe(folder: Folder) -> str:
    state = folder.read()
    if state.phase != "ready":
        return folder.activity(state)
    if folder.has_users():
        return "in use"
    left = max(0, folder.last_used_at() + folder.warm_seconds() - time.time())
    minutes, seconds = divmod(round(left), 60)
    return f"idle, and stops in {minutes} min {seconds} s"
