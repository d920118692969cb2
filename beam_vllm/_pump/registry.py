"""This process's pumps. Each keeps its lease, so that no step or bundle reloads a model."""

import atexit
import os
import threading
from dataclasses import dataclass, replace

from beam_vllm._pump.pump import Pump
from beam_vllm._server.folder import Folder
from beam_vllm._server.gpus import visible_gpus
from beam_vllm._server.lease import Lease
from beam_vllm._server.remote import Remote, remote_address
from beam_vllm._server.server import Server
from beam_vllm.engines._base import Engine, Settings
from beam_vllm.engines._endpoint import Endpoint


@dataclass(frozen=True)
class Limits:
    max_in_flight: int | None
    startup_timeout: float
    stall_timeout: float


_lock = threading.Lock()
_pumps: dict[object, Pump] = {}


def pump_for(engine: Engine, settings: Settings, limits: Limits) -> Pump:
    """Takes a lease if this process has none, but starts no engine."""
    key: object
    if isinstance(engine, Endpoint):
        address = remote_address(engine._base_url, engine._api_key_env)
        key = (address, settings.model, limits)

        def server() -> Server:
            return Remote(address, limits.startup_timeout)
    else:
        launch = engine._launch(replace(settings, gpus=visible_gpus()))
        folder = Folder.of(launch)
        key = (folder.path, limits)

        def server() -> Server:
            return Lease(settings.model, launch, folder, limits.startup_timeout)

    with _lock:
        if key not in _pumps:
            _pumps[key] = Pump(server(), limits.max_in_flight, limits.stall_timeout)
        return _pumps[key]


def shut_down(*, wait: bool = True) -> None:
    """Fails open requests, drops the leases, and waits for servers with no other user to stop."""
    with _lock:
        pumps = list(_pumps.values())
        _pumps.clear()
    for pump in pumps:
        pump.close()
    if wait:
        for pump in pumps:
            pump.server.wait_until_stopped()


_inherited: list[Pump] = []


def _forget_inherited() -> None:
    global _lock
    _lock = threading.Lock()
    for pump in _pumps.values():
        pump.closed = True
    # Kept alive, since finalizing them would reach into the parent's sockets and event loop.
    _inherited.extend(_pumps.values())
    _pumps.clear()


os.register_at_fork(after_in_child=_forget_inherited)
atexit.register(shut_down, wait=False)
