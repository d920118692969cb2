"""The text of an `.eml` file, as a mail program shows it. Attachments are named, and not read."""

import email
import email.policy
import io
from collections.abc import Iterator
from typing import Any

import webencodings

from beam_vllm._core import InputError
from beam_vllm._io._documents import html, marks
from beam_vllm._io._input import whole_text

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_BODIES = ("text/plain", "text/html")


def text_of(data: bytes, path: str, encoding: str | None) -> str:
    """`encoding` is for the parts that do not name their own."""
    mail = email.message_from_bytes(data, policy=email.policy.default)
    return "\n".join(_Reader(path, encoding).mail(mail)).strip()


class _Reader:
    def __init__(self, path: str, encoding: str | None) -> None:
        self._path, self._encoding, self._pictures = path, encoding, marks.Pictures()

    def mail(self, mail: Any) -> Iterator[str]:
        yield from (f"{name}: {value}" for name in _HEADERS for value in mail.get_all(name, ()))
        yield ""
        yield from filter(None, self._part(mail))

    def _part(self, part: Any) -> Iterator[str]:
        kind = part.get_content_type()
        if kind == "message/rfc822":
            yield "\n".join(["[Attached mail]", *self.mail(part.get_content())]).rstrip()
            yield "[End of attached mail]"
        elif part.get_content_maintype() == "multipart":
            if not part.is_multipart():
                raise InputError("the mail is damaged, as its parts cannot be told apart")
            for shown in _shown_parts(part):
                yield from self._part(shown)
        elif kind not in _BODIES or part.is_attachment():
            yield f"[Attachment: {part.get_filename() or kind}]"
        elif kind == "text/html":
            yield html.shown_text(self._decoded(part), self._pictures)
        else:
            yield self._decoded(part).replace("\r\n", "\n").strip()

    def _decoded(self, part: Any) -> str:
        content = part.get_payload(decode=True)
        if not (charset := part.get_content_charset()):
            return whole_text(self._path, io.BytesIO(content), self._encoding)
        # Mail programs name charsets as browsers do, for whom ISO-8859-1 has a euro sign.
        return str(webencodings.decode(content, charset)[0])


def _shown_parts(whole: Any) -> list[Any]:
    """The parts of a multipart that are not another form of one that is shown."""
    parts = list(whole.iter_parts())
    if whole.get_content_subtype() == "alternative":
        # The forms of a body go from the plainest to the richest.
        bodies = [
            part for part in parts if part.is_multipart() or part.get_content_type() in _BODIES
        ]
        return [part for part in parts if part not in bodies[:-1]]
    if whole.get_content_subtype() == "related":
        # The body has a mark for each picture that it shows by its id.
        body = whole.get_body(("html",))
        page = body.get_payload(decode=True) if body else b""
        return [part for part in parts if part is body or _address(part) not in page]
    return parts


def _address(part: Any) -> bytes:
    return f"cid:{part.get('Content-ID', '<none>').strip('<> ')}".encode()
