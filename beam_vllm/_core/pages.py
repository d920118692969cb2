"""A page of a PDF or an image file, as a short text that names it and as a picture.

A row holds only the name. The picture is rendered just before the row is sent to a model.
"""

import functools
import hashlib
import io
import re
from typing import Any, NamedTuple

from beam_vllm._core.errors import InputError
from beam_vllm._core.files import read_bytes
from beam_vllm._core.workers import in_worker

# In pixels, on the longer side. Ordinary print is then about 18 pixels high, and models that scale
# with an image's size read such a page in about 2,000 tokens.
PAGE_SIZE = 1536
_NAME = re.compile(r"(.+)#page=(\d+)&size=(\d+)&sha=([0-9a-f]{16})", re.DOTALL)
# In a document's text, this stands for a page that a vision model is still to write out.
SCAN_MARK = re.compile(r"\[Scanned page (\d+), size (\d+), of the file ([0-9a-f]{16})\]")
_RESOLUTION_TAGS = (282, 283)  # TIFF's dots per inch, across and down.


class Page(NamedTuple):
    path: str
    number: int  # From 1.
    size: int
    checksum: str  # Of the file, so that a changed one is asked about again.

    def __str__(self) -> str:
        return f"{self.path}#page={self.number}&size={self.size}&sha={self.checksum}"

    @property
    def mark(self) -> str:
        """What stands for it in its document's text. `SCAN_MARK` finds that."""
        return f"[Scanned page {self.number}, size {self.size}, of the file {self.checksum}]"

    @classmethod
    def marked(cls, mark: re.Match[str], path: str) -> "Page":
        return cls(path, int(mark[1]), int(mark[2]), mark[3])

    @classmethod
    def named(cls, text: str) -> "Page | None":
        found = _NAME.fullmatch(text)
        return cls(found[1], int(found[2]), int(found[3]), found[4]) if found else None

    def jpeg(self) -> bytes:
        """Raises InputError if it cannot be rendered."""
        function = f"{__name__}:render"
        return bytes(in_worker(function, self.checksum, self._read, self.number, self.size))

    def _read(self) -> bytes:
        try:
            data = read_bytes(self.path)
        except (OSError, ValueError) as error:
            raise InputError(f"the file cannot be read ({error})") from None
        if checksum_of(data) != self.checksum:
            raise InputError("the file has changed since its pages were listed; run the job again")
        return data


def checksum_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


@functools.lru_cache(maxsize=1)
def open_pdf(data: bytes) -> Any:
    """For a worker, which mostly gets one file's pages in a row."""
    import pypdfium2

    pdf = pypdfium2.PdfDocument(data)
    pdf.init_forms()
    return pdf


def open_image(data: bytes) -> tuple[Any, int]:
    """Also gives its number of pages. The further frames of other formats are no pages."""
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
    return image, getattr(image, "n_frames", 1) if image.format == "TIFF" else 1


def render(data: bytes, number: int, size: int) -> bytes:
    """Runs in a worker."""
    if is_pdf(data):
        page = open_pdf(data)[number - 1]
        picture = page.render(
            scale=(size - 0.01) / max(page.get_size()), rev_byteorder=True
        ).to_pil()
        page.close()
    else:
        picture = _photo(data, number, size)
    file = io.BytesIO()
    picture.convert("RGB").save(file, "JPEG", quality=90)
    return file.getvalue()


def _photo(data: bytes, number: int, size: int) -> Any:
    """Upright, on white, and no larger than `size`."""
    from PIL import Image, ImageOps

    image, _ = open_image(data)
    image.seek(number - 1)
    image.draft(None, (size, size))  # A JPEG can be decoded at a fraction of its size.
    across, down = (float(getattr(image, "tag_v2", {}).get(tag) or 1) for tag in _RESOLUTION_TAGS)
    if 1 < across / down < 4:  # A fax has fewer lines than dots to the inch.
        image = image.resize((image.width, round(image.height * across / down)))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Converting 16 bits to 8 would clip them, and not scale them.
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((size, size))
    return image
