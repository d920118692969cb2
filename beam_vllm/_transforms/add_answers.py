"""The transform from a table's rows to the same rows with their answers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from beam_vllm._answering import make_table_step
from beam_vllm._transforms.beam_rows import BeamRows, schema_fields
from beam_vllm._transforms.generate import RunStep, model_of
from beam_vllm._transforms.handler_base import Handler
from beam_vllm._types import (
    as_python,
)


class AddAnswersOutput(NamedTuple):
    answered: beam.PCollection
    failures: beam.PCollection


class AddAnswers(RunStep):
    """Asks a model about each row, and gives the row with the answer's columns.

    Rows are dicts or Beam rows, and Beam rows keep a schema. The output unpacks to
    `answered, failures`. docs/tables.md lists the columns.

    Args:
        handler: One of this library's model handlers.
        prompt: A template such as "Rate this: {review}". By default, the `prompt` or `messages`
            column, or the only one.
        system: A template for the system prompt.
        image: A template for an image's path or cell, or a list of them.
        schema: A type such as a pydantic model, or a JSON Schema, that answers must fit.
        regex: A pattern that answers must match.
        choices: The only answers allowed. Select and classify otherwise read a `choices` column.
        flatten: Give each field of the schema a column of its own, in place of `answer`.
        reask: After an invalid answer, show the model its error and ask again, this many times.
        vote: Take the commonest answer of up to this many samples.
        too_long: For a prompt that does not fit the context: "fail", "truncate" or "split".
        combine_prompt: For "split", a template that joins the pieces' `{answers}`.
        space_before_choice: For select, put a space between the prompt and a choice that has none.
        inference_args, checkpoint_dir, group_by_prefix, max_failure_ratio, gather_seconds: As for
            `Generate`.
    """

    spelling = staticmethod(as_python)  # How messages name settings. A front end overrides it.

    def __init__(
        self,
        handler: Handler,
        *,
        prompt: str | None = None,
        system: str | None = None,
        image: str | Sequence[str] | None = None,
        schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        flatten: bool = True,
        reask: int | None = None,
        vote: int | None = None,
        too_long: str = "fail",
        combine_prompt: str | None = None,
        space_before_choice: bool = True,
        inference_args: Mapping[str, Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        group_by_prefix: bool = False,
        max_failure_ratio: float | None = None,
        gather_seconds: float | None = None,
    ) -> None:
        step, self.builder, self.columns = make_table_step(
            model_of(handler),
            prompt=prompt,
            system=system,
            image=image,
            schema=schema,
            regex=regex,
            choices=choices,
            flatten=flatten,
            reask=reask,
            vote=vote,
            too_long=too_long,
            combine_prompt=combine_prompt,
            space_before_choice=space_before_choice,
            inference_args=inference_args,
            checkpoint_dir=checkpoint_dir,
            group_by_prefix=group_by_prefix,
            max_failure_ratio=max_failure_ratio,
            gather_seconds=gather_seconds,
            spelling=self.spelling,
        )
        super().__init__(step)

    def expand(self, rows: beam.PCollection) -> Any:
        step, row_type = self.step, Any
        if (fields := schema_fields(rows)) is not None:
            self.builder.check([name for name, _ in fields])
            beam_rows = BeamRows(fields, self.columns)
            step, row_type = replace(step, finish=beam_rows), beam_rows.row_type
        return AddAnswersOutput(*self._answer(rows, step, row_type))
