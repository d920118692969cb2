"""The programs of a table job: the user's own, and ours for `reask`, `vote` and `too_long`."""

import asyncio
import contextlib
import functools
import math
import re
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import pyarrow as pa

from beam_vllm._core import (
    ConfigError,
    JobRow,
    Json,
    Request,
    Row,
    RowFault,
    cell_text,
    changed,
    columns_like,
    did_you_mean,
    is_too_long,
    jsonable,
    set_to,
    setting,
    to_text,
)
from beam_vllm._steps import MOST_CALLS, Ask, CallError, check_program
from beam_vllm._tables.question.columns import ProgramResult, answer_columns
from beam_vllm._tables.question.examples import Examples
from beam_vllm._tables.question.requests import RequestBuilder
from beam_vllm._tables.question.settings import TableSettings
from beam_vllm._tables.question.templates import Template, row_fault
from beam_vllm._tables.values.cells import look_up
from beam_vllm._tasks import Length, control_tokens, positive_int, written_schema
from beam_vllm.programs import reask, vote

_COMBINE_PROMPT = (
    "These are the answers for the parts of one long text, in order:\n\n{answers}\n\n"
    "Use them to answer once, for the whole text.\n\n{request}"
)
_NOT_TOO_LONG: Json = {"truncate": {"truncated": False}, "split": {"pieces": 1}}
_LONGEST_DEFAULT_ANSWER = 1024
_SHORTEST_PIECE = 16  # Characters.
_SHRINK = 0.75  # After a refusal from a server that cannot count.
# The ends of paragraphs, of sentences, of lines and of words.
_BREAKS = [re.compile(p) for p in (r"\n\s*\n", r"[.!?][\"'”)]*\s+|[。！？]", r"\n", r"\s+")]


class TableProgram:
    """Asks about one row in the several calls that a question's settings may need."""

    def __init__(
        self,
        task: str,
        settings: TableSettings,
        builder: RequestBuilder,
        schema: Json | None,
        examples: Examples | None,
    ) -> None:
        self._task, self._builder, self._examples = task, builder, examples
        self._reask, self._vote, self._too_long = settings.reask, settings.vote, settings.too_long
        self._combine = Template(
            "combine_prompt", settings.combine_prompt or _COMBINE_PROMPT, marks_tags=True
        )
        if "answers" not in self._combine.fields:
            raise ConfigError(
                f"{self._combine.setting} must have {{answers}}, where the pieces' answers go."
            )
        counts = {"reask": self._reask, "vote": self._vote}
        steps = [set_to(name, positive_int(name, n)) for name, n in counts.items() if n]
        steps += [set_to("too_long", "split")] * (self._too_long == "split")
        if steps and task not in ("chat", "completions"):
            raise ConfigError(
                f"{steps[0]} needs generated answers, which {set_to('task', task)} does not give."
            )
        self._vote_on = _vote_key(settings.vote_on, schema) if settings.vote_on else None
        # A schema's field has a column already, but the part of a text that was voted on has none.
        self._shows_winner = bool(settings.vote_on and not schema)
        self.is_needed = bool(steps) or self._too_long != "fail" or examples is not None

    @property
    def column_types(self) -> Json:
        of_mode = {"truncate": {"truncated": pa.bool_()}, "split": {"pieces": pa.int64()}}
        types: Json = {"confidence": pa.float64()} if self._vote else {}
        types |= {"vote": pa.string()} if self._shows_winner else {}
        return types | of_mode.get(self._too_long, {})

    async def __call__(self, item: JobRow, ask: Ask) -> ProgramResult:
        answer, examples = functools.partial(self._answer, ask), self._examples
        columns: Json = {}
        shown = examples.chosen(item) if examples else ()
        while examples and shown:  # A row that is too long loses examples before it loses text.
            try:
                inference = await _LongRow(item, self._builder, ask, answer, self._task).whole()
                break
            except _TooLong:
                shown = shown[math.ceil(len(shown) / 4) :]
                item = examples.shown_only(item, shown)
        if shown:
            columns |= _NOT_TOO_LONG.get(self._too_long, {})
        elif self._too_long == "fail":
            inference = await answer(self._builder(item))
        else:
            long_row = _LongRow(item, self._builder, ask, answer, self._task)
            if self._too_long == "truncate":
                inference, columns["truncated"] = await long_row.truncate()
            else:
                inference, columns["pieces"] = await long_row.split(self._combine)
        if self._shows_winner:
            columns["vote"] = to_text(inference.value)
        if self._task != "embeddings":
            columns.update(prompt_tokens=ask.prompt_tokens, completion_tokens=ask.completion_tokens)
        return ProgramResult(inference, columns)

    async def _answer(self, ask: Ask, request: Request) -> Any:
        sample = functools.partial(reask, ask, times=self._reask or 0)
        if not self._vote:
            return await sample(request)
        try:
            return await vote(sample, request, self._vote, self._vote_on)
        except ValueError as error:
            raise RowFault("invalid_output", f"{error} See {setting('vote_on')}.") from None


def _vote_key(vote_on: str, schema: Json | None) -> Callable[[Any], Any]:
    """Returns what picks the part of an answer that is voted on: a field, or else a match."""
    if schema:
        if (name := re.split(r"[.[]", vote_on)[0]) not in (fields := schema.get("properties", ())):
            advice = did_you_mean(name, fields)
            raise ConfigError(f"{set_to('vote_on', vote_on)} is no field of the schema.{advice}")
        return lambda answer: look_up(Row(jsonable(answer.parsed) or {}), vote_on)
    try:
        pattern = re.compile(vote_on)
    except re.error as error:
        raise ConfigError(
            f"{set_to('vote_on', vote_on)} is not a regular expression: {error}."
        ) from None
    return lambda answer: (pattern.findall(answer.text) or [None])[-1]


class UserProgram:
    """Runs the user's program on a row's cells. `schema` is that of its return annotation."""

    def __init__(self, program: Any) -> None:
        import pydantic

        check_program(program)
        self._program = program
        self.schema: Json | None = None
        with contextlib.suppress(NameError, TypeError, KeyError):  # It has no usable annotation.
            returned = typing.get_type_hints(program)["return"]
            if typing.is_typeddict(returned):  # Before Python 3.12, pydantic takes no TypedDict.
                hints: Json = {n: (t, ...) for n, t in typing.get_type_hints(returned).items()}
                returned = pydantic.create_model(returned.__name__, **hints)
            schema = written_schema(returned)
            self.schema = (
                None if schema.get("type") == "object" and "properties" not in schema else schema
            )

    async def __call__(self, item: JobRow, ask: Ask) -> ProgramResult:
        row = item.row
        # A vote adds each sample's number to the seed, so rows' seeds must lie far apart.
        ask.seed_offset = (item.sample or 0) * MOST_CALLS
        ask.cell_tags = set(control_tokens.tags_in(to_text(row)))
        result = await self._program(row.with_cells(row), ask)  # It may change its own copy.
        tokens = {"prompt_tokens": ask.prompt_tokens, "completion_tokens": ask.completion_tokens}
        return ProgramResult(result, tokens)


class _TooLong(Exception):
    pass


class _LongRow:
    """Asks about a row that may not fit the context. One that does fit pays nothing extra."""

    def __init__(
        self,
        item: JobRow,
        builder: RequestBuilder,
        ask: Ask,
        answer: Callable[[Request], Awaitable[Any]],
        task: str,
    ) -> None:
        self._item, self._row = item, item.row
        self._builder, self._ask, self._answer = builder, ask, answer
        self._generates = task in ("chat", "completions")
        args = ask.inference_args
        self._max_tokens = (
            args.get("max_tokens") or args.get("max_completion_tokens") or ask.default_max_tokens
        )
        self._length: Length | None = None

    async def truncate(self) -> tuple[Any, bool]:
        try:
            return await self.whole(), False
        except _TooLong:
            texts = self._texts()

        def cut(size: int) -> Request:
            return self._request(
                {name: text[:size] for name, text in texts.items() if len(text) > size}
            )

        size = await self._largest_fit(cut, max(map(len, texts.values())))
        while size >= _SHORTEST_PIECE:
            try:
                return await self._try(cut(size)), True
            except _TooLong:
                size = int(size * _SHRINK)
        raise self._no_room()

    async def split(self, combine: Template) -> tuple[Any, int]:
        try:
            return await self.whole(), 1
        except _TooLong:
            name, text = max(self._texts().items(), key=lambda cell: len(cell[1]))
        answers = await self._answer_pieces(name, text)
        listed = {name: "[the text]"}
        request = self._builder.asked_in(self._with(listed), "[the text]")
        joined = await self._join(answers, combine, listed | {"request": request})
        return joined, len(answers)

    async def whole(self) -> Any:
        request = self._builder(self._item)
        try:
            answer = await self._try(request)
        except CallError as error:
            if error.fault.cut_off and not error.fault.max_tokens:
                await self._check_fit(request)
            raise
        columns = answer_columns(answer)
        # A server takes a prompt that only just fits, and then cuts the answer off.
        if (
            columns.get("finish_reason") == "length"
            and columns["completion_tokens"] != self._max_tokens
        ):
            await self._check_fit(request)
        return answer

    async def _try(self, request: Request) -> Any:
        if not (self._length and self._generates):
            return await self._send(request)
        # Answers that are to be joined must not fill the context, so at first they get a limit.
        try:
            answer = await self._send(
                changed(request, max_tokens=self._room_for_answer(self._length))
            )
            if self._max_tokens or answer_columns(answer).get("finish_reason") != "length":
                return answer
        except CallError as error:
            if self._max_tokens or not error.fault.cut_off:
                raise
        return await self._send(request)

    async def _send(self, request: Request) -> Any:
        try:
            return await self._answer(request)
        except CallError as error:
            if is_too_long(error.fault):
                raise _TooLong from None
            raise

    async def _whole_answer(self, request: Request) -> Any:
        """Returns an answer, and raises if it was cut off, which a joined answer would hide."""
        answer = await self._try(request)
        if answer_columns(answer).get("finish_reason") == "length":
            advice = f"Set a larger {setting('max_tokens')}, for which the pieces then leave room."
            fault = row_fault(self._row, f"a piece's answer was cut off. {advice}")
            fault.kind, fault.raw, fault.cut_off = "invalid_output", answer.text, True
            raise fault
        return answer

    def _room_for_answer(self, length: Length) -> int:
        default = min(_LONGEST_DEFAULT_ANSWER, length.context // 4)
        return (self._max_tokens or default) if self._generates else 1

    async def _fits(self, request: Request) -> bool | None:
        """Whether a request fits the context. It is None if the server cannot count."""
        length = self._length = await self._ask.measure(request)
        return length and length.prompt + self._room_for_answer(length) <= length.context

    async def _check_fit(self, request: Request) -> None:
        if await self._fits(request) is False:
            raise _TooLong

    async def _largest_fit(self, request_of: Callable[[int], Request], too_many: int) -> int:
        """Returns the most characters that fit, to within a few percent."""
        fitting = 0
        while too_many - fitting > max(1, fitting // 50):
            size = (fitting + too_many) // 2
            if size < _SHORTEST_PIECE:
                break
            if (fits := await self._fits(request_of(size))) is None:
                return int(too_many * _SHRINK)
            fitting, too_many = (size, too_many) if fits else (fitting, size)
        return fitting

    async def _answer_pieces(self, name: str, text: str) -> list[Any]:
        """Returns an answer for each piece of a text that is known to be too long."""
        text = text.strip()
        size = await self._largest_fit(lambda size: self._request({name: text[:size]}), len(text))
        if size < _SHORTEST_PIECE:
            raise self._no_room()

        async def answer(piece: str) -> list[Any]:
            try:
                await self._check_fit(request := self._request({name: piece}))
                return [await self._whole_answer(request)]
            except _TooLong:  # Its tokens are denser than those of the text's start.
                return await self._answer_pieces(name, piece)

        groups = await asyncio.gather(*map(answer, _pieces(text, size)))
        return [answer for group in groups for answer in group]

    async def _join(self, answers: list[Any], combine: Template, cells: Json) -> Any:
        if len(answers) == 1:
            return answers[0]
        listed = "\n\n".join(f"{n}. {answer.text.strip()}" for n, answer in enumerate(answers, 1))
        row = self._builder.row_of(self._with(cells | {"answers": listed}))
        request = self._builder.with_prompt(combine.render(row), self._with(cells))
        try:
            await self._check_fit(request)
            return await self._whole_answer(request)
        except _TooLong:
            if len(answers) == 2:
                raise row_fault(
                    self._row,
                    "two pieces' answers are too long to be joined. Lower "
                    f"{setting('max_tokens')}.",
                ) from None
        halves = answers[: len(answers) // 2], answers[len(answers) // 2 :]
        joined = await asyncio.gather(*(self._join(half, combine, cells) for half in halves))
        return await self._join(list(joined), combine, cells)

    def _texts(self) -> dict[str, str]:
        names = self._builder.text_fields(self._row)
        if not names:
            raise row_fault(
                self._row,
                f"the conversation is too long, and {setting('too_long')} cuts only text.",
            )
        return {name: cell_text(look_up(self._row, name)).strip() for name in names}

    def _with(self, cells: Json) -> JobRow:
        row = self._row
        own = {(columns_like(name, row) or [name])[0]: cell for name, cell in cells.items()}
        return self._item.with_cells(row | own)

    def _request(self, cells: Json) -> Request:
        return self._builder(self._with(cells))

    def _no_room(self) -> RowFault:
        return row_fault(
            self._row,
            "the rest of the prompt and the answer leave no room for the text. Lower "
            f"{setting('max_tokens')}, or shorten the prompt.",
        )


def _pieces(text: str, size: int) -> list[str]:
    """Cuts a text into pieces, each of which ends at the best break in its second half."""
    pieces, start = [], 0
    while len(text) - start > size:
        ends = (
            list(pattern.finditer(text, start + size // 2, start + size)) for pattern in _BREAKS
        )
        end = next((found[-1].end() for found in ends if found), start + size)
        pieces.append(text[start:end])
        start = end
    return [piece for piece in (*pieces, text[start:]) if piece.strip()]
