"""A checkpoint's files, and the thread that saves replies to them.

docs/inside/checkpoints.md has the format.
"""

import collections
import dataclasses
import functools
import gzip
import hashlib
import json
import re
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

from beam_vllm._client import decode
from beam_vllm._core import (
    LOG,
    BeamVLLMError,
    ConfigError,
    Json,
    Readers,
    Row,
    cells_of,
    create_plain,
    describe,
    hub_commit,
    join_path,
    list_files,
    local_fingerprint,
    open_plain,
    setting,
    to_json,
    vocabulary_fingerprint,
)
from beam_vllm._steps.old_formats import OLD_VERSIONS, is_uncompressed, upgraded
from beam_vllm._tasks import ModelSpec, PreparedRequest, digest
from beam_vllm.engines import Endpoint

PART_NAME = re.compile(r"answers-[0-9a-f]{32}\.jsonl(\.gz)?")
_FORMAT, _VERSION = "beam-vllm-checkpoint", 2
# An object store shows a file only once it is closed, so each save is a new part.
_SAVE_SECONDS = 3
_PART_BYTES = 16 << 20
_SAVE_ATTEMPTS = 3


class SavedReply(NamedTuple):
    """One reply. For a row of one request, `row` is that request's key and `copy` is empty."""

    key: str
    reply: bytes
    row: str
    copy: str = ""  # Tells equal rows apart.
    repeat: int = 0  # How many equal calls the row had made before.
    retry: int = 0  # How many invalid replies to this very call were saved before.
    stamp: str = ""  # See `stamp_of`. An empty one fits every model.
    owner: str = ""  # See `owner_of`. Only a sampled reply has one.
    saved_at: float = 0


class Part(NamedTuple):
    records: list[SavedReply]
    settings: Mapping[str, str] | None = None
    saved_at: float = 0
    output: str = ""  # A digest of the path of the output that these answers were asked for.


def list_parts(folder: str) -> list[str]:
    return [path for path in list_files(folder, "answers-*.jsonl*") if path.endswith(("l", ".gz"))]


def _write_part(file: IO[bytes], records: Sequence[SavedReply], about: Json) -> None:
    header = {"format": _FORMAT, "version": _VERSION, "answers": len(records)}
    lines = [to_json(header | about | {"saved_at": time.time()})]
    for key, reply, row, copy, repeat, retry, stamp, owner, _ in records:
        line: Json = {"key": key, "stamp": stamp, "reply": reply.decode(errors="replace")}
        if copy:
            line.update(row=row, copy=copy, repeat=repeat, retry=retry)
        if owner:
            line["owner"] = owner
        lines.append(to_json(line))
    is_base64 = b'"embedding":"' in records[0].reply[:64]  # Slow to compress, and to little gain.
    file.write(gzip.compress(b"\n".join([*lines, b""]), compresslevel=0 if is_base64 else 3))


def read_part(path: str, key_suffix: str) -> Part:
    """Returns a part of any released format. `key_suffix` is that of this run's keys."""
    with open_plain(path) as file:
        data = b"".join(iter(lambda: file.read(8 << 20), b""))
    try:
        lines = (data if is_uncompressed(path) else gzip.decompress(data)).splitlines()
        header = json.loads(lines[0])
        if header["format"] != _FORMAT:
            raise ValueError("it is of another format")
        if header["version"] in (*OLD_VERSIONS, _VERSION):
            if len(lines) - 1 != header["answers"]:
                raise ValueError("it is not whole")
            header, replies = upgraded(header, map(decode, lines[1:]), key_suffix)
            saved_at = header["saved_at"]
            records = [_record(line, saved_at) for line in replies]
            return Part(records, header["settings"], saved_at, header.get("output", ""))
    except Exception as error:  # A file can be cut short or damaged anywhere.
        LOG.warning(
            "Skipping the half-written checkpoint part %s (%s). Its rows are asked again.",
            path,
            describe(error),
        )
        return Part([])
    raise ConfigError(
        f"{path} has checkpoint format {header['version']}, and this release reads format "
        f"{_VERSION}. Upgrade beam-vllm, or use another {setting('checkpoint_dir')}."
    )


def _record(line: Json, saved_at: float) -> SavedReply:
    key: str = line["key"]
    return SavedReply(
        key,
        line["reply"].encode(),
        line.get("row", key),
        line.get("copy", ""),
        line.get("repeat", 0),
        line.get("retry", 0),
        line["stamp"],
        line.get("owner", ""),
        saved_at,
    )


class PartWriter:
    """One for each step and process, however many threads and bundles that has."""

    def __init__(self, folder: str, about: Json, readers: Readers) -> None:
        """`about` holds more fields for each part's header."""
        self._folder, self._about, self._readers = folder, about, readers
        self._unsaved: collections.deque[SavedReply] = collections.deque()
        self._error: BeamVLLMError | None = None
        self._saving, self._timing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._new_bytes = 0
        self._saved_at = -float(_SAVE_SECONDS)

    def add(self, record: SavedReply) -> None:
        with self._timing:
            self._unsaved.append(record)
            self._new_bytes += len(record.reply)
            if self._timer is None:
                self._timer = threading.Timer(_SAVE_SECONDS, self.save)
                self._timer.daemon = True
                self._timer.start()

    def check(self) -> None:
        """Raises once for a save that failed. Its answers are tried again with the next."""
        if self._new_bytes >= _PART_BYTES:  # The caller waits, so that replies cannot pile up.
            self.save()
        error, self._error = self._error, None
        if error:
            raise error

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Saves what is new. Call `check` to learn whether it worked."""
        with self._saving:
            with self._timing:
                if self._timer:
                    self._timer.cancel()
                self._timer, self._new_bytes, left = None, 0, len(self._unsaved)
            while left:
                self._saved_at = time.monotonic()
                records = self._take(left)
                left -= len(records)
                if not self._write(records):
                    return self._unsaved.extendleft(records)

    def _take(self, most: int) -> list[SavedReply]:
        records: list[SavedReply] = []
        size = 0
        while len(records) < most and size < _PART_BYTES:
            records.append(self._unsaved.popleft())
            size += len(records[-1].reply)
        return records

    def _write(self, records: list[SavedReply]) -> bool:
        # One name for all attempts, so that an answer is never saved twice.
        name = f"answers-{uuid.uuid4().hex}.jsonl.gz"
        for attempt in range(_SAVE_ATTEMPTS):
            time.sleep(0.2 * attempt)
            try:
                with create_plain(path := join_path(self._folder, name)) as file:
                    self._readers.restrict(path)  # A shared folder may not be ours to close.
                    _write_part(file, records, self._about)
                return True
            except Exception as error:
                cause = describe(error)
        self._error = BeamVLLMError(
            f"Cannot save answers in {setting('checkpoint_dir', given=self._folder)} "
            f"{self._folder!r} ({cause}). Check that the workers can write there, and that it has "
            "room."
        )
        return False


_lock = threading.Lock()
_writers: weakref.WeakValueDictionary[str, PartWriter] = weakref.WeakValueDictionary()


def writer_for(step_id: str, folder: str, about: Json, readers: Readers) -> PartWriter:
    with _lock:
        return _writers.setdefault(step_id, PartWriter(folder, about, readers))


class Identity(NamedTuple):
    """What a model and an adapter are, beyond their names. Each is empty if it is not known."""

    model: str
    vocabulary: str = ""
    adapter: str = ""


@functools.lru_cache(maxsize=256)
def identity_of(spec: ModelSpec, adapter: str | None, _moment: object) -> Identity:
    """Returns what a model and its adapter are.

    Each `_moment` looks again, since weights can be trained or downloaded in between.
    """
    engine, settings = spec.engine, spec.settings
    if isinstance(engine, Endpoint):
        return Identity(digest(engine.same_as or engine.base_url)[:16])
    adapter_path = settings.adapters.get(adapter or "")
    return Identity(
        local_fingerprint(settings.model)
        or hub_commit(settings.model, settings.flags.get("revision")),
        vocabulary_fingerprint(settings.model),
        local_fingerprint(adapter_path) if adapter_path else "",
    )


def stamp_of(spec: ModelSpec, request: PreparedRequest, moment: object) -> str:
    """Returns what a reply depends on beside its key: the model, adapter and table's defaults."""
    fields = request.fields or {}
    identity = identity_of(spec, fields.get("adapter") or fields.get("model"), moment)
    model = f"{identity.model}+{identity.vocabulary}" if identity.vocabulary else identity.model
    return f"{model}/{identity.adapter}/{request.variant}"


def stamps_fit(saved: str, now: str) -> bool:
    """Weights or a vocabulary that one of the two does not know are taken to be the same."""
    if not saved or saved == now:
        return True
    (model, rest), (model_now, rest_now) = saved.split("/", 1), now.split("/", 1)
    return rest == rest_now and (not (model and model_now) or model == model_now.partition("+")[0])


def owner_of(element: Any, pair_key: tuple[Any, ...] = ()) -> str:
    """Tells apart rows that ask the same, so that each gets its own sampled answer back.

    It is a checksum of the row's cells, a dash, and the row's position if that is known. The key
    of a row that came as a pair counts as one more cell.
    """
    try:
        checksum = cells_checksum(cells_of(element) | ({"": pair_key} if pair_key else {}))
    except Exception:  # An element can be anything.
        return ""
    file, place = element.position if isinstance(element, Row) else (0, 0)
    return f"{checksum:x}-{file}.{place}"


def cells_checksum(cells: Json) -> int:
    return zlib.crc32(to_json(cells))


def element_key(element: Any) -> str:
    text = json.dumps(_plain(element), separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any, depth: int = 32) -> Any:
    """Returns any value as plain JSON.

    A pickle will not do, as equal values can pickle differently.
    """
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, type) or not depth:
        return getattr(value, "__name__", "")
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return sorted(
            ([str(key), _plain(item, depth - 1)] for key, item in value.items()), key=repr
        )
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item, depth - 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    for method in ("tolist", "tobytes", "model_dump", "_asdict"):
        if hasattr(value, method):
            return _plain(getattr(value, method)(), depth - 1)
    if dataclasses.is_dataclass(value):
        return _plain(
            [getattr(value, field.name) for field in dataclasses.fields(value)], depth - 1
        )
    has_own_text = type(value).__repr__ is not object.__repr__
    return repr(value) if has_own_text else _plain(getattr(value, "__dict__", None), depth - 1)
