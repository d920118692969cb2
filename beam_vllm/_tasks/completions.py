"""openai's result types, with our attributes. Importing openai takes a second or more."""

from typing import Any, Self

import openai
import openai.types.chat
import pydantic

from beam_vllm._core import Json, pickling
from beam_vllm._tasks.thinking import split_reasoning


class _WithParsed(openai.BaseModel):
    parsed: Any = pydantic.Field(default=None, exclude=True, repr=False)
    """The first choice's validated value, if the request had a constraint."""

    # Set in a table job that asks for them.
    confidence: float | None = pydantic.Field(default=None, exclude=True, repr=False)
    field_confidences: Any = pydantic.Field(default=None, exclude=True, repr=False)

    @classmethod
    def from_reply(cls, reply: Json) -> Self:
        try:
            return cls.model_validate(reply)
        except pydantic.ValidationError:
            # Ten times slower, but takes what openai's types lack, such as other finish reasons.
            return cls.construct(**reply)

    def __getstate__(self) -> dict[Any, Any]:
        state = super().__getstate__()
        if self.parsed is not None:
            state["__dict__"] = {**state["__dict__"], "parsed": pickling.dumps(self.parsed)}
        return state

    def __setstate__(self, state: dict[Any, Any]) -> None:
        if (blob := state["__dict__"]["parsed"]) is not None:
            state["__dict__"]["parsed"] = pickling.loads(blob)
        super().__setstate__(state)


class Completion(openai.types.Completion, _WithParsed):
    """openai's Completion, with `text` and `parsed`."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> None:
        return None


class ChatCompletion(openai.types.chat.ChatCompletion, _WithParsed):
    """openai's ChatCompletion, with `text`, `parsed` and `reasoning`."""

    @property
    def text(self) -> str:
        return split_reasoning(self.choices[0].message)[1]

    @property
    def reasoning(self) -> str | None:
        return split_reasoning(self.choices[0].message)[0]
