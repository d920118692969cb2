"""The stage in which a vision model writes out the scanned pages of documents."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from beam_vllm._core import (
    NO_THINKING,
    SCAN_MARK,
    ConfigError,
    Failure,
    JobRow,
    Json,
    Page,
    Request,
    Route,
    Row,
    RowFault,
    setting,
)
from beam_vllm._steps import MOST_CALLS, Ask, CallError, Step, make_step
from beam_vllm._tables.question.templates import row_fault
from beam_vllm._tables.stages import doctags
from beam_vllm._tables.stages.base import Stage
from beam_vllm._tasks import LOOPS, ModelSpec

_ROUTE: Route = "chat/completions"
_MOST_TOKENS = 6000  # A dense page takes about 2,000. A model that is stuck would never end.
# At temperature 0 a model may repeat a line for ever, or take the page for a picture.
_TEMPERATURES = (0, 0.3)
_ENDLESS = "The model's text did not come to an end. Another model may read the page."
_PAGES_AT_ONCE = 32  # Of one document. Each holds its picture in memory while it is open.


class _Reading(NamedTuple):
    """How one kind of model is asked for a page's text."""

    prompt: str
    fields: Json
    as_text: Callable[[str], str]


_BY_INSTRUCTION = _Reading(
    "Write out all the text on this page, exactly and in reading order. Give each row of a table "
    "one line, with | between its cells. Add nothing of your own.",
    {"chat_template_kwargs": NO_THINKING},
    str.strip,
)
# Docling's models know only a few prompts, and mark a page's parts with special tokens.
_DOCLING = _Reading(
    "Convert this page to docling.", {"skip_special_tokens": False}, doctags.plain_text
)


def check_documents(columns: Sequence[str]) -> None:
    """Raises unless rows with these columns can be documents."""
    if not {"path", "text"} <= {*columns}:
        raise ConfigError(
            f"{setting('ocr_model')} reads the scans in documents, and these rows are none, as "
            "they lack the columns path and text. Give the files as the input of run_job or the "
            "command, or read them with ReadRows(keep_scans=True)."
        )


class ReadScans(Stage):
    """Puts the text of each scanned page in the place of its mark, in the column `text`.

    A document fails as a whole if one of its pages does. `fields` are more of the step's.
    """

    step: Step
    name, asks = "ocr_model", True

    def __init__(self, model: ModelSpec, **fields: Any) -> None:
        super().__init__("")
        if model.task_class.name != "chat":
            raise ConfigError(f"{setting('ocr_model')} must be a chat model, or its handler.")
        model = model.identified()
        model.engine.require("images")
        reading = _DOCLING if "docling" in model.settings.model.lower() else _BY_INSTRUCTION
        wanted = reading.fields | {"repetition_detection": LOOPS}
        own = {name: one for name, one in wanted.items() if model.engine.takes(_ROUTE, name)}
        self.step = make_step(
            model,
            program=_WriteOut(reading),
            inference_args={"max_tokens": _MOST_TOKENS, **own},
            **fields,
        )

    def takes(self, item: JobRow) -> bool:
        text = dict.get(item.row, "text")
        return not item.unreadable and isinstance(text, str) and bool(SCAN_MARK.search(text))

    def answered(self, item: JobRow, output: Any) -> JobRow:
        if isinstance(output, Failure):
            return item._replace(unreadable=output)
        return item.with_cells(item.row | {"text": output.inference})


class _WriteOut:
    """The program that asks for each scanned page of a row, and returns the row's whole text."""

    def __init__(self, reading: _Reading) -> None:
        self._reading = reading

    async def __call__(self, item: JobRow, ask: Ask) -> str:
        row, turns = item.row, asyncio.Semaphore(_PAGES_AT_ONCE)
        pages = [
            Page.marked(mark, str(row.get("path"))) for mark in SCAN_MARK.finditer(row["text"])
        ]
        if len(pages) > MOST_CALLS:
            raise row_fault(row, f"the document has over {MOST_CALLS:,} scanned pages; split it")

        async def read(page: Page) -> str | RowFault:
            async with turns:
                return await self._text_of(page, ask)

        # The other pages are still read after one has failed, so that a rerun needs only that one.
        texts = dict(zip(pages, await asyncio.gather(*map(read, pages)), strict=True))
        _check_pages(row, texts)
        in_order = iter(pages)

        def written_out(_: re.Match[str]) -> str:
            page = next(in_order)
            return str(texts[page]) or f"[Page {page.number} has no text that could be read]"

        return SCAN_MARK.sub(written_out, row["text"])

    async def _text_of(self, page: Page, ask: Ask) -> str | RowFault:
        """Returns a page's text, which is empty if the model finds none, or else its fault."""
        parts = [{"type": "image", "image": str(page)}, self._reading.prompt]
        for temperature in _TEMPERATURES:
            text = await self._try(
                Request([{"role": "user", "content": parts}], temperature=temperature), ask
            )
            if text and (isinstance(text, str) or text.kind != "invalid_output"):
                break
        return text

    async def _try(self, request: Request, ask: Ask) -> str | RowFault:
        try:
            answer = await ask(request)
        except CallError as error:
            if error.fault.kind != "invalid_output":
                return error.fault
            return RowFault("invalid_output", _ENDLESS, error.fault.raw)
        if answer.choices[0].finish_reason != "stop":
            return RowFault("invalid_output", _ENDLESS, answer.text)
        text = self._reading.as_text(answer.text or "")
        return text if text.replace(doctags.PICTURE, "").strip() else ""


def _check_pages(row: Row, texts: dict[Page, str | RowFault]) -> None:
    """Raises RowFault if a page has failed, or if the document has no text at all."""
    faults = {page.number: one for page, one in texts.items() if isinstance(one, RowFault)}
    for number, fault in faults.items():
        others = f", like {len(faults) - 1:,} more" if len(faults) > 1 else ""
        raise fault.reworded(
            f"{setting('ocr_model')} failed on page {number}{others}: {fault.message}"
        )
    if not (any(texts.values()) or SCAN_MARK.sub("", row["text"]).strip()):
        raise RowFault("invalid_output", f"{setting('ocr_model')} found no text in this document.")
