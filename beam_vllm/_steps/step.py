"""The settings of one model's pass over rows, and how they make a row's request and key."""

import inspect
import os
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Protocol

from beam_vllm._core import (
    ConfigError,
    Failure,
    JobRow,
    Readers,
    Record,
    RowFault,
    Spelling,
    as_python,
    describe,
    errors_spelled,
    is_local,
    must_be,
    set_to,
    setting,
)
from beam_vllm._steps.checkpoint import element_key, identity_of, list_parts, owner_of
from beam_vllm._steps.digests import URL_SETTING, WEIGHTS_SETTING
from beam_vllm._steps.first_paths import FirstPaths
from beam_vllm._steps.programs import Program
from beam_vllm._steps.work_item import NotAsked, WorkItem
from beam_vllm._tasks import LoadedModel, ModelSpec, Task, digest, seconds
from beam_vllm.engines import Endpoint


class Recorder(Protocol):
    """Makes a table job's record of each row."""

    @property
    def name(self) -> str:
        """What the records say gave their answers."""

    def answered(self, item: JobRow, inference: Any) -> Record:
        """Raises RowFault if the answer does not fit the table."""

    def failed(self, item: JobRow, failure: Failure) -> Record: ...


@dataclass(frozen=True)
class Step:
    """One model's pass over rows: what is asked, and where the answers are saved."""

    model: ModelSpec
    _: KW_ONLY
    request_fn: Callable[[Any], Any] | None = None
    key_fn: Callable[[Any], Any] | None = None  # Gives another element to make the key from.
    inference_args: Mapping[str, Any] | None = None
    program: Program | None = None
    checkpoint_dir: str | None = None
    # The folder of a job with one question. Its answers serve too, if their settings are these.
    shared_dir: str | None = None
    group_by_prefix: bool = False
    gather_seconds: float | None = None
    needs_trial: bool = False  # Rows go one at a time, until one has been answered and recorded.
    spelling: Spelling = as_python
    recorder: Recorder | None = None  # With one, each row comes out as a `Record`.
    question: str = ""  # The name of the table's question that it asks.
    takes: Callable[[JobRow], bool] | None = None  # Which rows it asks about, if not all.
    explain: Callable[[RowFault], RowFault] | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)  # More settings that keys depend on.
    saved_since: float = 0  # Answers that were saved before this time are asked again.
    reports_saved: bool = True  # Off if a later step counts and logs the same saved answers.
    output_id: str = ""  # Marks the saved answers as those of one output.
    readers: Readers = Readers()  # Who may read the saved answers.
    first_paths: FirstPaths = FirstPaths()  # How keys spell the paths of documents.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    built_at: float = field(default_factory=time.time)

    @property
    def saved_in(self) -> list[str]:
        """The folders in which it looks for saved answers."""
        return [folder for folder in (self.checkpoint_dir, self.shared_dir) if folder]

    def parts(self) -> list[str]:
        return [path for folder in self.saved_in for path in list_parts(folder)]

    def anew(self) -> "Step":
        """Returns a copy for one more pass, which shares nothing with the earlier ones."""
        return replace(self, id=uuid.uuid4().hex, built_at=time.time())

    def task(self) -> Task:
        with errors_spelled(self.spelling):
            return LoadedModel(self.model).task(self.inference_args)

    def settings(self, task: Task) -> dict[str, str]:
        """Returns a digest of each setting, by which a rerun can say why answers do not fit."""
        is_remote = isinstance(self.model.engine, Endpoint)
        identity = identity_of(self.model, (self.inference_args or {}).get("adapter"), self.id)
        notes = {
            **self.notes,
            URL_SETTING if is_remote else WEIGHTS_SETTING: identity.model,
            "the model's vocabulary": identity.vocabulary,
            "the adapter's content": identity.adapter,
        }
        return task.default_settings() | {
            name: digest(value)[:8] for name, value in notes.items() if value
        }

    def prepare(self, task: Task, element: Any) -> tuple[WorkItem, Any]:
        """Returns a row's request with its keys, and the plain prompt if there is one."""
        keyed, given, sample = self.checkpoint_dir is not None, element, ""
        if isinstance(element, JobRow):
            if self.takes and not self.takes(element):
                return WorkItem(element, NotAsked("invalid_request", "")), None
            given = element.element if element.sample is None else element.row
            # The suffix gives each of a row's samples an answer of its own.
            sample = f"+{element.sample}" if keyed and element.sample else ""
        respelling = self.first_paths.respelling(given) if keyed else None
        pair_key = element.key if isinstance(element, JobRow) else ()

        if self.program and not self.request_fn:
            first = self.first_paths.row(given)
            names = (element_key(first) + sample, owner_of(first, pair_key)) if keyed else ("", "")
            return WorkItem(element, None, *names, respelling=respelling), None
        try:
            request = self.request_fn(element) if self.request_fn else element
            prepared, prompt = task.prepare(request, keyed=keyed)
            stored = request
            if keyed and self.key_fn and self.request_fn and (other := self.key_fn(element)):
                stored = self.request_fn(other)
            stored = respelling.of(stored) if respelling else stored
            if stored is not request:
                prepared.key = task.prepare(stored, keyed=True)[0].key
        except RowFault as fault:
            return WorkItem(element, fault), None
        except Exception as error:
            message = f"request_fn raised {describe(error)}"
            return WorkItem(element, RowFault("invalid_request", message)), None
        prepared.key += sample
        has_own_answer = self.program or not prepared.deterministic
        owner = ""
        if keyed and (has_own_answer or prepared.may_have_samples):
            owner = owner_of(self.first_paths.row(given), pair_key)
        prepared.owner = owner if has_own_answer else ""
        return WorkItem(element, prepared, prepared.key, owner, respelling=respelling), prompt


def make_step(model: ModelSpec, **given: Any) -> Step:
    """Returns a step with these fields, once it has checked them."""
    step = Step(model := model.identified(), **given)
    if step.request_fn is not None and not callable(step.request_fn):
        raise must_be("request_fn", "a function", step.request_fn)
    if step.program is not None:
        check_program(step.program, needs_request=step.group_by_prefix and not step.request_fn)
    seconds("gather_seconds", step.gather_seconds)
    folder = None if step.checkpoint_dir is None else checked_folder(step.checkpoint_dir)
    model.task(step.inference_args).check_defaults()
    return replace(step, checkpoint_dir=folder)


def check_program(program: Any, *, needs_request: bool = False) -> None:
    if not any(map(inspect.iscoroutinefunction, (program, getattr(program, "__call__", None)))):  # noqa: B004
        raise must_be("program", "an `async def` function of a row and `ask`", program)
    if needs_request:
        raise ConfigError(
            f"{setting('group_by_prefix')} needs to know how each row's prompt begins. Beside "
            f"{setting('program')}, give Generate a request_fn that makes the row's first request."
        )


def checked_folder(given: Any) -> str:
    """Returns a checkpoint's folder as a URL or an absolute path, and raises if it is neither."""
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise must_be("checkpoint_dir", "a folder's path", given)
    folder = str(given)
    if not is_local(folder):
        return folder
    if os.path.isfile(folder):
        raise ConfigError(f"{set_to('checkpoint_dir', folder)} is a file. Name a folder.")
    return os.path.abspath(os.path.expanduser(folder))
