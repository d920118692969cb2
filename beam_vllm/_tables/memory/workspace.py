"""The files that a job keeps beside its output, and which of them it may replace."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from beam_vllm._core import (
    BeamVLLMError,
    ConfigError,
    Readers,
    beside,
    create_plain,
    exists,
    file_checksum,
    find_files,
    is_local,
    join_path,
    list_files,
    read_bytes,
    remove_file,
    remove_folder,
    replace_file,
    set_to,
    setting,
    store_tag,
    to_json,
)
from beam_vllm._io import Destination, Input
from beam_vllm._steps import PART_NAME, list_parts, read_part
from beam_vllm._tables.corrections import Correction, write_with
from beam_vllm._tables.memory.job_record import (
    RECORD_SUFFIX,
    RECORDS_SUFFIX,
    JobRecord,
    for_record,
    from_record,
    hidden_beside,
    resolved,
)
from beam_vllm._tables.memory.old_formats import is_saved_by_age, upgraded
from beam_vllm._tables.memory.spelled_folders import FOLDERS_FILE, SpelledFolders
from beam_vllm._tasks import digest

# These folders within a checkpoint hold the answers of a job's other models.
FALLBACK_FOLDER, EMBEDDER_FOLDER, OCR_FOLDER = "fallback", "embedder", "ocr"
_OTHER_FOLDERS = (FALLBACK_FOLDER, EMBEDDER_FOLDER, OCR_FOLDER)
_QUESTION_FOLDER = "question-"  # The question's name follows.
_PARTS_RECORDED = 1000
_OUTPUT, _OVERWRITE = setting("output"), set_to("overwrite", True)


def question_folder(checkpoint: str, question: str) -> str:
    """Returns the folder within a checkpoint for one of several questions."""
    return join_path(checkpoint, _QUESTION_FOLDER + question)


class Workspace:
    """One output's files: the output, its failed rows, its checkpoint and its hidden records.

    Attributes:
        old: The record of the run that wrote the output, which is empty if there was none.
        questions: The names of this run's, if it has several.
        is_handed_over: Whether a job goes on with these files after this process has let them go.
    """

    def __init__(
        self, destination: Destination, checkpoint_dir: str | None, overwrite: bool
    ) -> None:
        self.destination, self.overwrite = destination, overwrite
        self.checkpoint = os.path.expanduser(checkpoint_dir or destination.path + ".checkpoint")
        self._is_checkpoint_ours = checkpoint_dir is None
        self._target = resolved(destination.path)
        self.output_id = digest(self._target)[:8]
        self.records_path = hidden_beside(destination.path, RECORDS_SUFFIX)
        self.corrections_path = destination.corrections_path
        self._record_path = hidden_beside(destination.path, RECORD_SUFFIX)
        self._summary_path = hidden_beside(destination.path, ".summary.json")
        self._fresh_path = f"{self.checkpoint.rstrip('/')}/fresh-since"
        self.old = upgraded(JobRecord.read(self._record_path))
        self._readers, self.is_handed_over = Readers(), False
        self.questions: Sequence[str] = ()

    @property
    def _paths(self) -> list[str]:
        return [*self.destination.shard_paths, self.destination.failed_path]

    @property
    def needs_matching(self) -> bool:
        """Whether any run must match the input's rows with a repair's answers or corrections."""
        with contextlib.suppress(ValueError, OSError):  # `claimed` explains a path that is wrong.
            return self.old.is_repaired or exists(self.corrections_path)
        return False

    def would_replace(self, path: str) -> bool:
        return resolved(path) in map(resolved, self._paths)

    def find_inputs(self, patterns: Sequence[str], exclude: Sequence[str]) -> list[str]:
        """Returns the input's files, without this job's own. Raises if one would be replaced."""
        own = [self.checkpoint, self.destination.parts_folder, *self.old.paths(self._record_path)]
        own += [self.corrections_path, *exclude]
        files = find_inputs(patterns, own + self._paths * self.overwrite)
        for path in filter(self.would_replace, files):
            raise ConfigError(
                f"{path} is an input, and {set_to('output', self.destination.path)} would replace "
                f"it. Choose another output. {_OVERWRITE} replaces it only if a folder or a glob "
                "named it, and then does not read it."
            )
        return files

    def check_ours(self) -> None:
        """Raises unless the files that this run would replace are as an earlier run left them."""
        for path in filter(exists, [*self._paths, *self._obsolete()]):
            is_empty = is_local(path) and os.path.getsize(path) == 0
            if self.relative(path) not in self.old.files and not is_empty:
                self.refuse("exists, and there is no record that this command made it", path)
            if self.is_edited(path):
                advice = (
                    "To use the answers that you changed, mark their rows in the column "
                    "`confirmed`, save it under another name, and give that to "
                    f"{setting('corrections')}. "
                )
                self.refuse("was edited after it was written", path, advice)

    def is_edited(self, path: str) -> bool:
        """Whether a file that the last run wrote has other contents now."""
        name = self.relative(path)
        known = self.old.files.get(name)
        if not known:
            return False
        # An unchanged tag spares the download. A changed one proves nothing, as a copy may get one.
        if name in self.old.tags and self.old.tags[name] == store_tag(path):
            return False
        return file_checksum(path) not in known

    def refuse(self, reason: str, path: str | None = None, advice: str = "") -> None:
        if not self.overwrite:
            raise ConfigError(
                f"{path or self.destination.path} {reason}. {advice}Choose another {_OUTPUT}, or "
                f"add {_OVERWRITE} to replace it."
            )

    def old_outputs(self) -> list[str]:
        """Returns the files with answers that the last run wrote, and that are still there."""
        failed = resolved(self.destination.failed_path)
        paths = (path for path in self.old.paths(self._record_path) if path != failed)
        return [path for path in paths if self.old.answers and exists(path)]

    def save_record(self, record: JobRecord, checksums: dict[str, str]) -> None:
        """Writes the job's record, just before the drafts replace the files that it describes."""
        # The old checksums stay, in case the run is killed before the files are replaced.
        files = {name: sums[:1] for name, sums in self.old.files.items()}
        for path, checksum in checksums.items():
            files[self.relative(path)] = [checksum, *files.get(self.relative(path), ())]
        self._write_record(replace(record, files=files))

    def record_tags(self) -> None:
        """Adds the tags of a bucket's files to the record, and drops their old checksums.

        It runs after the drafts have been renamed, which in a bucket copies them under new tags.
        """
        if is_local(self._record_path):
            return
        record = JobRecord.read(self._record_path)
        tags = {self.relative(path): store_tag(path) for path in filter(exists, self._paths)}
        files = {name: sums[:1] for name, sums in record.files.items()}
        self._write_record(replace(record, files=files, tags=tags))

    def _write_record(self, record: JobRecord) -> None:
        with create_plain(draft := join_path(self.destination.parts_folder, "record")) as file:
            file.write(to_json(vars(record)))
        replace_file(draft, self._record_path)

    def add_corrections(self, corrections: Sequence[Correction]) -> None:
        """Adds to the output's file of corrections, in one step that cannot be left half done."""
        if corrections:
            draft = join_path(self.destination.parts_folder, "corrections")
            try:
                write_with(corrections, self.corrections_path, draft)
                replace_file(draft, self.corrections_path)
            except OSError as error:
                reason = error.strerror or error
                raise ConfigError(f"Cannot write {self.corrections_path}: {reason}.") from error

    def finish(self) -> None:
        for path in self._obsolete():
            remove_file(path)
        remove_file(self._fresh_path)

    def parts(self, questions: Iterable[str] | None = None) -> list[str]:
        """Returns the checkpoint's files, those of its other models and of these questions too.

        By default the questions are those of this run and of the last one.
        """
        names = {*self.old.questions, *self.questions} if questions is None else questions
        folders = [self.checkpoint, *(question_folder(self.checkpoint, name) for name in names)]
        folders += [join_path(folder, name) for folder in folders for name in _OTHER_FOLDERS]
        return [path for folder in folders for path in list_parts(folder)]

    def sample_of_parts(self, left_out: Iterable[str]) -> list[str]:
        """Returns the names of some parts. The names are random, so the first are a sample."""
        names = sorted(map(os.path.basename, set(self.parts(self.questions)) - set(left_out)))
        return names[:_PARTS_RECORDED]

    def has_old_answers_saved(self) -> bool:
        """Whether the checkpoint still has what it had when the output was written."""
        parts = self.parts()
        if (is_saved := is_saved_by_age(self.old, self._record_path, parts)) is not None:
            return is_saved
        needs_none = 0 < self.old.corrected == self.old.answers
        return (bool(parts) or needs_none) and {*self.old.parts} <= {*map(os.path.basename, parts)}

    def replaced_parts(self, since: float, is_this_job: Callable[[Any], bool]) -> list[str]:
        """Returns the parts that `fresh` makes needless. `is_this_job` takes a part's settings.

        A checkpoint that the user named may serve other outputs too, whose answers must stay.
        """
        replaced = []
        for path in self.parts():
            part = read_part(path, "")
            is_other = os.path.basename(os.path.dirname(path)) in _OTHER_FOLDERS
            is_ours = self._is_checkpoint_ours or part.output == self.output_id
            if part.saved_at < since and is_ours and (is_other or is_this_job(part.settings)):
                replaced.append(path)
        return replaced

    def fresh_since(self) -> float:
        """Returns when `fresh` began: now, or with an earlier run that was interrupted."""
        with contextlib.suppress(ValueError):
            if exists(self._fresh_path):
                return float(read_bytes(self._fresh_path))
        return time.time()

    def begin_fresh(self, since: float) -> None:
        with create_plain(self._fresh_path) as file:
            file.write(str(since).encode())

    @contextlib.contextmanager
    def claimed(self, readers: Readers) -> Iterator[None]:
        """Proves that the output can be written, and keeps a second local run away from it.

        From then on, the job's own files are closed to all but `readers`.
        """
        self._readers = readers
        path = self.destination.path
        if is_local(path) and os.path.exists(path) and not os.access(path, os.W_OK):
            raise ConfigError(f"Cannot write {_OUTPUT} {path}: the file is read-only.")
        _probe(self._summary_path, f"{_OUTPUT} {path}")
        if not self._is_checkpoint_ours:
            what = f"{setting('checkpoint_dir')} {self.checkpoint}"
            _probe(join_path(self.checkpoint, ".probe"), what)
        with self._locked() if is_local(path) else contextlib.nullcontext():
            # Another run may just have ended.
            self.old = upgraded(JobRecord.read(self._record_path))
            # A new output is drafted in the parts folder, and is no more open than that.
            for folder in (self.checkpoint, self.destination.parts_folder):
                make_private_folder(folder, readers)
            hidden = (self.records_path, self._record_path)
            for file in (self.destination.failed_path, self.corrections_path, *hidden):
                readers.restrict(file)
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = self._target + ".checkpoint"
        try:
            os.makedirs(lock, exist_ok=True)
            folder = os.open(lock, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(f"Cannot make {lock}: {error.strerror}.") from error
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            raise ConfigError(
                f"Another run is writing {self.destination.path}. Wait for it, or choose "
                f"another {_OUTPUT}."
            ) from None
        except OSError:
            pass  # Some network filesystems have no locks.
        try:
            yield
        finally:
            if not self.is_handed_over:
                self._tidy(lock)
            os.close(folder)

    def _tidy(self, lock: str) -> None:
        """Deletes what a run needed only while it ran."""
        remove_folder(self.destination.parts_folder)
        remove_file(self._summary_path)
        if self._is_checkpoint_ours and not self.parts():
            remove_file(join_path(self.checkpoint, FOLDERS_FILE))
        for unused in (lock, self.destination.path + ".checkpoint"):
            with contextlib.suppress(OSError):
                os.rmdir(unused)  # Only if nothing was saved.

    def save_summary(self, summary: dict[str, Any]) -> None:
        """Saves a worker's summary in a file, which is the one way back that every runner has."""
        with create_plain(self._summary_path) as file:
            self._readers.restrict(self._summary_path)  # It quotes labels, and a failed row.
            file.write(json.dumps(summary).encode())

    def take_summary(self) -> dict[str, Any]:
        if not exists(self._summary_path):
            raise BeamVLLMError(
                "The job ended, but its output cannot be seen from here. On a cluster, put "
                f"{setting('input')} and {_OUTPUT} on a filesystem that this machine and the "
                "workers share."
            )
        summary: dict[str, Any] = json.loads(read_bytes(self._summary_path))
        remove_file(self._summary_path)
        return summary

    def _obsolete(self) -> list[str]:
        """Returns an earlier run's shards, which would mix with this run's."""
        shards = self.destination.existing_shards() if self.destination.num_shards > 1 else []
        earlier = {*self.old.paths(self._record_path), *map(resolved, shards)}
        folder = os.path.dirname(resolved(beside(self.destination.path, "x")))
        # A record is only a file, so it is not trusted with paths outside the output's folder.
        return sorted(
            p for p in earlier - set(map(resolved, self._paths)) if os.path.dirname(p) == folder
        )

    def relative(self, path: str) -> str:
        return for_record(path, self._record_path)

    def spelled_folders(self, files: Input) -> SpelledFolders:
        return SpelledFolders(files, self.checkpoint, self.old, self._record_path)


def find_inputs(patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[str]:
    """Returns the input's files. A folder or a glob leaves out what was made from those files."""
    files = find_files(patterns, exclude)
    named, made = set(map(resolved, files)), set()
    for folder in {os.path.dirname(path) for path in files if path not in patterns}:
        for path in list_files(folder or ".", f".*{RECORD_SUFFIX}"):
            record = JobRecord.read(path)
            if named.intersection(from_record(name, path) for name in record.inputs):
                made.update(record.paths(path))
    return [
        path
        for path in files
        if path in patterns
        or not (resolved(path) in made or PART_NAME.fullmatch(os.path.basename(path)))
    ] or files


def make_private_folder(folder: str, readers: Readers) -> None:
    """Closes a local folder to all but `readers`, and for that makes it if it is missing."""
    if readers.limits and is_local(folder):
        with contextlib.suppress(OSError):  # The first write there reports it.
            os.makedirs(folder, exist_ok=True)
        readers.restrict(folder)


def _probe(path: str, what: str) -> None:
    try:
        with create_plain(path) as file:
            file.write(b"probe")  # Some object stores take no empty file.
        remove_file(path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, FileExistsError | NotADirectoryError):
            reason = "a part of its path is a file, and not a folder"
        raise ConfigError(f"Cannot write {what}: {reason}.") from error
