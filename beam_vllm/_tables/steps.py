"""The program behind `reask`, `vote` and `too_long`."""

import functools
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_vllm import programs
from beam_vllm._tables.cells import as_row
from beam_vllm._tables.columns import StepsResult
from beam_vllm._tables.long_rows import LongRow
from beam_vllm._tables.request_builder import RequestBuilder
from beam_vllm._tables.template import Template
from beam_vllm._tasks import positive_int
from beam_vllm._types import ConfigError, Json, Request, must_be, set_to, setting
from beam_vllm.programs import Ask

_TOO_LONG_MODES = ("fail", "truncate", "split")

_COMBINE_PROMPT = (
    "A text was too long to read at once, so this request was answered for each of its parts.\n\n"
    "Request: {request}\n\nThe answers, in order:\n\n{answers}\n\n"
    "Join these into one answer to the request, for the whole text."
)


@dataclass(frozen=True)
class Steps:
    reask: int | None = None
    vote: int | None = None
    too_long: str = "fail"
    combine_prompt: str | None = None

    def check(self, task: str, inference_args: Json) -> None:
        if self.too_long not in _TOO_LONG_MODES:
            raise must_be("too_long", f"one of {', '.join(_TOO_LONG_MODES)}", self.too_long)
        if self.combine_prompt is not None and self.too_long != "split":
            raise ConfigError(
                setting("combine_prompt") + " needs " + set_to("too_long", "split") + "."
            )
        if "answers" not in self.combine_template.fields:
            raise ConfigError(
                self.combine_template.setting
                + " must have {answers}, where the pieces' answers go."
            )
        given = [
            set_to(name, positive_int(name, n))
            for name, n in (("reask", self.reask), ("vote", self.vote))
            if n
        ]
        for step in given + [set_to("too_long", "split")] * (self.too_long == "split"):
            if task not in ("chat", "completions"):
                raise ConfigError(
                    step
                    + " needs generated answers, which "
                    + set_to("task", task)
                    + " does not give."
                )
        if self.vote and inference_args.get("temperature") == 0:
            raise ConfigError(
                set_to("vote", self.vote)
                + " needs samples that differ, so raise "
                + setting("temperature")
                + " above 0."
            )

    @property
    def are_needed(self) -> bool:
        return bool(self.reask or self.vote) or self.too_long != "fail"

    @property
    def combine_template(self) -> Template:
        return Template("combine_prompt", self.combine_prompt or _COMBINE_PROMPT)

    @property
    def column_types(self) -> Json:
        of_mode = {"truncate": {"truncated": pa.bool_()}, "split": {"pieces": pa.int64()}}
        return ({"confidence": pa.float64()} if self.vote else {}) | of_mode.get(self.too_long, {})


@dataclass(frozen=True)
class TableProgram:
    builder: RequestBuilder
    steps: Steps
    task: str

    async def __call__(self, element: Any, ask: Ask) -> StepsResult:
        answer, row = functools.partial(self._answer, ask), as_row(element)
        columns: Json = {}
        if self.steps.too_long == "fail":
            inference = await answer(self.builder(row))
        else:
            long_row = LongRow(row, self.builder, ask, answer, self.task)
            if self.steps.too_long == "truncate":
                inference, columns["truncated"] = await long_row.truncate()
            else:
                inference, columns["pieces"] = await long_row.split(self.steps.combine_template)
        if self.task != "embeddings":
            columns.update(prompt_tokens=ask.prompt_tokens, completion_tokens=ask.completion_tokens)
        return StepsResult(inference, columns)

    async def _answer(self, ask: Ask, request: Request) -> Any:
        sample = functools.partial(programs.reask, ask, times=self.steps.reask or 0)
        if not self.steps.vote:
            return await sample(request)
        if "seed" in ask.inference_args:  # The vote varies a seed that it can see.
            request.params["seed"] = ask.inference_args["seed"]
        return await programs.vote(sample, request, self.steps.vote)
