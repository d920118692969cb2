"""The model handlers. docs/handlers.md lists the keywords that they all take."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from beam_vllm._transforms.handler_base import Handler, HandlerKeywords
from beam_vllm._types import ConfigError, did_you_mean, setting


class VLLMCompletionsModelHandler(Handler):
    """Continues each prompt, which is text, token ids or a `Request`.

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags, such as `{"max-model-len": 8192}`.
    """

    _task = "completions"


class VLLMChatModelHandler(Handler):
    """Answers each conversation, which is a list of messages, text (one turn) or a `Request`.

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        chat_template_path: A Jinja template on any Beam filesystem, read on the workers.
        vllm_server_kwargs: The server's flags, such as `{"max-model-len": 8192}`.
        system_prompt: Goes before each conversation that has no system message of its own.
    """

    _task = "chat"

    def __init__(
        self,
        model_name: str,
        chat_template_path: str | os.PathLike[str] | None = None,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        system_prompt: str | None = None,
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        self._set_up(
            model_name,
            vllm_server_kwargs,
            keywords,
            chat_template_path=chat_template_path,
            system_prompt=system_prompt,
        )


class VLLMClassifyModelHandler(VLLMChatModelHandler):
    """Labels each conversation with one of its `Request`'s `choices`, and says how sure it is.

    The inference has the `choice` (also as `text`), its `confidence`, the `probabilities` by label,
    and `label_share`: how much of the model's own probability the labels held. It takes the chat
    handler's arguments.
    """

    _task = "classify"


class VLLMEmbeddingsModelHandler(Handler):
    """Gives each text, or list of token ids, its vector as a list of floats.

    Args:
        model_name: An embedding model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags.
    """

    _task = "embed"
    _batch_rows = 4096  # A batch's vectors are all held at once.


class VLLMSelectModelHandler(Handler):
    """Ranks a `Request`'s `choices` by their likelihood after its prompt.

    The inference has the best one's `index` and `choice`, all the `scores`, their
    `probabilities` by choice, and the best one's as `confidence`.

    Args:
        model_name: A model on the Hugging Face hub, or a folder on the workers.
        vllm_server_kwargs: The server's flags.
        score: The "sum" of a choice's token logprobs, or their "mean".
    """

    _task = "select"

    def __init__(
        self,
        model_name: str,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        score: Literal["sum", "mean"] = "sum",
        **keywords: Unpack[HandlerKeywords],
    ) -> None:
        self._set_up(model_name, vllm_server_kwargs, keywords, score=score)


_HANDLER_OF_TASK: dict[str, type[Handler]] = {
    "chat": VLLMChatModelHandler,
    "completions": VLLMCompletionsModelHandler,
    "classify": VLLMClassifyModelHandler,
    "select": VLLMSelectModelHandler,
    "embed": VLLMEmbeddingsModelHandler,
}


def handler_for(task: str, model_name: str, **keywords: Any) -> Handler:
    """For front ends that cannot hold objects."""
    if task not in _HANDLER_OF_TASK:
        raise ConfigError(
            setting("task", given=task)
            + f" must be one of {', '.join(_HANDLER_OF_TASK)}, not {task!r}."
            f"{did_you_mean(task, _HANDLER_OF_TASK)}"
        )
    return _HANDLER_OF_TASK[task](model_name, **keywords)
