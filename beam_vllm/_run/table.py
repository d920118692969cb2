"""Runs `AddAnswers` here, over rows that are in memory."""

import threading
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from beam_vllm._answering import answer_in_process, choose_grouping
from beam_vllm._filesystems import use_default_options
from beam_vllm._run import frames
from beam_vllm._server import starting_activity
from beam_vllm._tables import PromptProfile, Row, cells_of, free_names
from beam_vllm._tasks import Outcome
from beam_vllm._transforms import AddAnswers
from beam_vllm._types import Failure, Json, dropped_interrupts_resent


@dropped_interrupts_resent()
def run(rows: Any, handler: Any, **keywords: Any) -> Any:
    """Asks a model about each row, and returns the rows with their answers, in input order.

    A failed row stays in its place, with `error_kind` and `error`. After an interrupt, the same
    call resumes if it has a `checkpoint_dir`.

    Args:
        rows: Texts or dicts, a pandas or Polars DataFrame, an Arrow table or a Hugging Face
            dataset. A DataFrame gives a DataFrame of its own kind, and the others a list of dicts.
        handler: One of this library's model handlers.
        **keywords: Those of `AddAnswers`. Without `group_by_prefix`, rows are grouped if that
            would save the engine work.
    """
    ask = AddAnswers(handler, **keywords)
    use_default_options()
    table = [
        Row(cells_of(row), position=(0, place)) for place, row in enumerate(frames.rows_of(rows))
    ]
    columns = ask.columns.taken = list(dict.fromkeys(name for row in table for name in row))
    added: list[Json] = [{} for _ in table]
    if table:
        _check(ask, table, columns, may_group=keywords.get("group_by_prefix") is None)
        _answer(ask, table, added)
    wanted = [*ask.columns.types] if all("error_kind" in cells for cells in added) else []
    wanted += dict.fromkeys(
        name for cells in sorted(added, key=lambda a: "error_kind" in a) for name in cells
    )
    names = free_names(dict.fromkeys(wanted), columns or frames.column_names(rows))
    values = {free: [cells.get(name) for cells in added] for name, free in names.items()}
    return frames.with_columns(
        rows, table, values, {names[n]: t for n, t in ask.columns.types.items() if n in names}
    )


def _check(ask: AddAnswers, table: list[Row], columns: list[str], *, may_group: bool) -> None:
    known, profile = dict.fromkeys(columns), PromptProfile(ask.builder)
    for row in table:
        known.update(dict.fromkeys(ask.builder.nested_fields_in(row, known)))
        if may_group:
            profile.add(row)
    ask.builder.check(list(known), "the input")
    if may_group:
        ask.step = replace(ask.step, group_by_prefix=choose_grouping(ask.step, profile))


def _answer(ask: AddAnswers, table: list[Row], added: list[Json]) -> None:
    def note(output: Any, _: Outcome) -> None:
        if isinstance(output, Failure):
            added[output.example.position[1]] = {"error_kind": output.kind, "error": output.message}
        else:
            added[output.position[1]] = {
                name: output[held] for name, held in output.added.names.items()
            }
        bar.update()

    def show_activity() -> None:
        while not done.wait(1):
            activity = starting_activity()
            bar.set_postfix_str(f"the engine is {activity}" if activity else "")

    done = threading.Event()
    with tqdm(total=len(table), unit="row") as bar:
        threading.Thread(target=show_activity, daemon=True).start()
        try:
            answer_in_process(table, ask.step, note)
        finally:
            done.set()
            bar.set_postfix_str("")
