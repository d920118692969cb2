"""The recipe for the fake server."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from beam_vllm._core import ConfigError, describe, must_be
from beam_vllm.engines import FOLDER, SOCKET, Engine, Launch, Settings, flag_count

_DEFAULT_SLOTS = 256


class FakeEngine(Engine):
    """A real HTTP server with no model, launched, shared and restarted like any other engine.

    Example:
        handler = VLLMChatModelHandler("any name", engine=FakeEngine(str.upper))

    Args:
        respond: Called in the server's process with each prompt's text (for chat, the last
            message's), and with the request's body too if it takes a second argument. It returns
            the answer; docs/guides/testing.md lists the other things that it can do. By default the
            prompt is its own answer.
    """

    has_tokenizer = True

    def __init__(self, respond: Callable[..., Any] | None = None) -> None:
        super().__init__()
        if respond is not None and not callable(respond):
            raise must_be("respond", "a function", respond)
        try:
            # Pickled once, here, so that every worker finds the same server.
            self._respond = cloudpickle.dumps(respond)
        except Exception as error:
            raise ConfigError(
                f"respond runs in another process, but cannot be pickled ({describe(error)})."
            ) from None
        places = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        self._path = os.pathsep.join(dict.fromkeys(places))

    def launch(self, settings: Settings) -> Launch:
        slots = flag_count(settings.flags, "max-num-seqs", default=_DEFAULT_SLOTS)
        models = [self.served_name(settings), *sorted(settings.adapters)]
        context = str(settings.flags.get("max-model-len"))
        server = (self._interpreter, "-m", "beam_vllm.testing._server")
        return Launch(
            argv=(*server, SOCKET, f"{FOLDER}/respond", str(slots), *models),
            env={"PYTHONPATH": self._path, "FAKE_CONTEXT": context if context.isdigit() else ""},
            files={
                "respond": self._respond,
                # Unread, but as with a real engine, other settings make another server.
                "settings": repr((settings.flags, settings.chat_template)).encode(),
            },
            slots=slots,
            progress_metrics=("vllm:generation_tokens_total",),
            waiting_metric="vllm:num_requests_waiting",
        )
