"""A row for each page, and its picture for a vision model."""

import base64
import io
import shutil
from pathlib import Path

import pytest
from PIL import Image

from beam_vllm import AddAnswers, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import ReadRows, WriteRows
from tests.http_server import answer
from tests.io.documents import pdf, picture
from tests.support import pipeline, read_jsonl, saved_text

JOB = "--input scans --input_format pages --image {image} --prompt Read."


@pytest.fixture(autouse=True)
def scans(cli, server):
    """The model answers with each picture's size, and the colour of its top left corner."""

    def describe(request):
        url = request.body["messages"][-1]["content"][0]["image_url"]["url"]
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        corner = "dark" if max(image.getpixel((5, 5))) < 100 else "light"
        return answer(request, f"{image.width}x{image.height} {corner}")

    server.intercept = lambda request: None if request.is_probe else describe(request)
    Path("scans").mkdir()
    Path("scans/a.pdf").write_bytes(pdf(["Hello"], picture("00FFFF00")))
    photo, exif = Image.new("RGB", (400, 200), "white"), Image.Exif()
    photo.paste("black", (0, 100, 100, 200))
    exif[0x0112] = 6  # The camera lay on its side.
    photo.save("scans/b.jpg", exif=exif)
    first, second = (Image.new("1", (3072, 100), shade) for shade in (0, 1))
    first.save("scans/c.tiff", save_all=True, append_images=[second])
    Image.new("RGBA", (50, 50)).save("scans/d.png")


EXPECTED = [
    ("scans/a.pdf", 1, "Hello", "1187x1536 light"),
    ("scans/a.pdf", 2, "", "1187x1536 dark"),
    ("scans/b.jpg", 1, "", "200x400 dark"),
    ("scans/c.tiff", 1, "", "1536x50 dark"),
    ("scans/c.tiff", 2, "", "1536x50 light"),
    ("scans/d.png", 1, "", "50x50 light"),
]


def written():
    return [(r["path"], r["page"], r["text"], r["answer"]) for r in read_jsonl("out.jsonl")]


@pytest.mark.parametrize("more", ["", "--runner FnApiRunner", "--reask 1"])
def test_each_page_is_a_row_whose_picture_only_the_model_gets(run, server, more):
    assert (run(f"{JOB} {more}").status, written()) == (0, EXPECTED)
    assert len(Path("out.jsonl").read_text() + saved_text(Path("out.jsonl.checkpoint"))) < 8000
    server.requests.clear()
    Image.new("RGB", (60, 60)).save("scans/d.png")
    assert run(f"{JOB} {more}").status == 0
    assert (len(server.requests), written()[-1][-1]) == (1, "60x60 dark")


def test_the_size_can_be_set_and_a_bad_file_fails_alone(run):
    Path("scans/e.txt").write_text("No picture")
    Path("scans/b.jpg").write_bytes(Path("scans/b.jpg").read_bytes()[:-400])
    assert run(f"{JOB} --page_size 512").status == 3
    assert (len(written()), written()[0][-1]) == (5, "396x512 light")
    assert [row["source_file"] for row in read_jsonl("out.failed.jsonl")] == [
        "scans/b.jpg",
        "scans/e.txt",
    ]


@pytest.mark.parametrize("asked", ["--prompt 'Read {image}'", "--prompt {text} --system {image}"])
def test_a_picture_in_a_text_template_is_refused(run, server, asked):
    status, _, err = run(f"--input scans --input_format pages {asked}")
    assert (status, "--image" in err, server.requests) == (2, True, [])


def test_a_scan_is_not_answered_from_no_text(run, server):
    server.intercept = lambda _: None
    assert run("--input scans/a.pdf --input_format pages --prompt '{path}: {text}'").status == 3
    (failed,) = read_jsonl("out.failed.jsonl")
    assert (failed["page"], "--image" in failed["error"]) == (2, True)
    assert [request.prompt for request in server.requests] == ["scans/a.pdf: Hello"]


def test_a_scan_keeps_the_rotation_that_its_file_gives_it(run):
    Path("turned.pdf").write_bytes(pdf(picture("00FFFF00"), page_entries="/Rotate 90"))
    assert run(JOB.replace("scans", "turned.pdf")).status == 0
    assert written() == [("turned.pdf", 1, "", "1536x1187 light")]


def test_pages_in_a_pipeline(server):
    vision = VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    with pipeline() as p:
        pages, _ = p | ReadRows("scans", input_format="pages")
        _ = pages | AddAnswers(vision, prompt="Read.", image="{image}") | WriteRows("out.jsonl")
    assert written() == EXPECTED


def test_each_image_format_is_read_from_a_real_writers_file(run):
    shutil.rmtree("scans")
    Path("scans").mkdir()
    names = [f"talk.{kind}" for kind in ("bmp", "gif", "jpg", "png", "tif", "webp")]
    for name in names:
        shutil.copy(Path(__file__).parents[1] / "data" / "documents" / name, "scans")
    assert run(JOB).status == 0
    assert written() == [(f"scans/{name}", 1, "", "80x60 light") for name in names]
