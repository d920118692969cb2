"""`ocr_model` writes out the scanned pages of documents before the questions are asked."""

import base64
import io
import itertools
from pathlib import Path

import pytest
from PIL import Image

import beam_vllm
from beam_vllm import AddAnswers, ConfigError, VLLMChatModelHandler
from beam_vllm.engines import VLLM, Endpoint
from beam_vllm.io import ReadRows, WriteRows
from tests.http_server import answer, error
from tests.io.documents import pdf, picture
from tests.support import pipeline, read_csv, read_jsonl, saved_text
from tests.tables.several.conftest import write_csv

JOB = "--input letters --prompt {text} --temperature 0 --ocr_model eyes"
TEXTS = {
    "letters/a.pdf": "Hello\n\nA page of 1187x1536\n\nBye",
    "letters/b.jpg": "A page of 400x200",
    "letters/c.tiff": "A page of 300x100\n\nA page of 301x100",
    "letters/d.pdf": "Only text",
    "letters/e.txt": "A note",
}


def size_in(request):
    if isinstance(parts := request.body["messages"][-1]["content"], str):
        return None
    data = base64.b64decode(parts[0]["image_url"]["url"].partition(",")[2])
    return "{}x{}".format(*Image.open(io.BytesIO(data)).size)


@pytest.fixture(autouse=True)
def pages(cli, server):
    """The vision model answers with a picture's size, unless the test has a reply for that size."""
    replies = {}

    def read(request):
        if size := size_in(request):
            return replies.get(size, lambda _: answer(request, f"A page of {size}"))(request)
        return None

    server.intercept = read
    Path("letters").mkdir()
    Path("letters/a.pdf").write_bytes(pdf(["Hello"], picture("00FFFF00"), ["Bye"]))
    Image.new("RGB", (400, 200), "white").save("letters/b.jpg")
    first, second = (Image.new("1", (width, 100)) for width in (300, 301))
    first.save("letters/c.tiff", save_all=True, append_images=[second])
    Path("letters/d.pdf").write_bytes(pdf(["Only text"]))
    Path("letters/e.txt").write_text("A note")
    return replies


def pictures_sent(server):
    return sorted(filter(None, map(size_in, server.requests)))


@pytest.mark.parametrize("runner", ["", "--runner FnApiRunner"])
def test_each_document_is_one_row_and_only_its_scans_are_sent(run, server, runner):
    assert run(f"{JOB} {runner}").status == 0
    rows = read_jsonl("out.jsonl")
    assert {row["path"]: row["text"] for row in rows} == TEXTS
    assert all(row["answer"] == row["text"].upper() for row in rows)
    assert pictures_sent(server) == ["1187x1536", "300x100", "301x100", "400x200"]
    assert [name for name, _ in itertools.groupby(b["model"] for b in server.bodies)] == [
        "eyes",
        "m",
    ]


def test_pages_are_saved_and_serve_another_question_under_another_spelling(run, server):
    run(JOB)
    server.requests.clear()
    flags = "--input ./letters --prompt 'Sum up: {text}' --ocr_model eyes --overwrite"
    assert run(flags).status == 0 and not pictures_sent(server)
    assert "base64" not in saved_text(Path("out.jsonl.checkpoint/ocr"))


def test_without_it_the_message_names_it_and_adding_it_asks_only_the_rest(run, server):
    assert run(JOB.removesuffix(" --ocr_model eyes")).status == 3
    assert ["--ocr_model" in row["error"] for row in read_jsonl("out.failed.jsonl")] == [True] * 3
    server.requests.clear()
    assert run(JOB).status == 0
    assert sum(body["model"] == "m" for body in server.bodies) == 3


@pytest.mark.parametrize("runner", ["", "--runner FnApiRunner"])
@pytest.mark.parametrize(
    "reply", [lambda _: error(400), lambda request: answer(request, "A pa", finish_reason="length")]
)
def test_a_page_that_fails_fails_its_document_by_name(run, server, pages, reply, runner):
    pages["301x100"] = reply
    assert run(f"{JOB} {runner}").status == 3
    (failed,) = read_jsonl("out.failed.jsonl")
    assert failed["path"] == "letters/c.tiff" and "page 2" in failed["error"]
    assert len(read_jsonl("out.jsonl")) == 4


def test_a_rerun_asks_only_for_the_failed_page_and_one_that_is_stuck_is_sampled(run, server, pages):
    pages["301x100"] = lambda _: error(400)
    run(JOB)
    reasons = iter(["length", "stop"])
    pages["301x100"] = lambda request: answer(request, "At last", finish_reason=next(reasons))
    server.requests.clear()
    assert run(JOB).status == 0 and pictures_sent(server) == ["301x100"] * 2
    assert server.bodies[1]["temperature"] > 0 and "At last" in read_jsonl("out.jsonl")[2]["text"]


def test_a_page_with_no_text_leaves_a_mark_and_a_document_with_none_fails(run, pages):
    pages["301x100"] = pages["400x200"] = lambda request: answer(request, " ")
    run(JOB)
    assert [row["path"] for row in read_jsonl("out.failed.jsonl")] == ["letters/b.jpg"]
    assert "[Page 2 has no text" in read_jsonl("out.jsonl")[1]["text"]


def test_doclings_markup_becomes_text(run, pages):
    tags = (
        "<doctag><text><loc_1><loc_2>Shop & Co, 1 < 2</text>\n<otsl><loc_3><ched>Item<ched>RM<nl>"
        "<fcel>Tea<ecel><nl></otsl>"
        "<text><loc_1><loc_50><loc_90><loc_60>Jam</text><text><loc_1><loc_61><loc_90><loc_70>Bun</text>"
        "<text><loc_300><loc_51><loc_350><loc_61>3.50</text>"
        "<picture><loc_1><loc_80><loc_90><loc_99><logo></picture></doctag>"
    )
    pages["400x200"] = lambda request: answer(request, tags)
    run("--input letters/b.jpg --prompt {text} --ocr_model granite-docling")
    assert (
        read_jsonl("out.jsonl")[0]["text"]
        == "Shop & Co, 1 < 2\nItem | RM\nTea |\nJam | 3.50\nBun\n[Picture]"
    )


def test_a_marked_copy_corrects_a_scans_row(run):
    run(f"{JOB} --all_rows --output out.csv")
    copy = read_csv()
    copy[1].update(answer="Mine", confirmed="x")
    write_csv("checked.csv", copy)
    assert run(f"{JOB} --all_rows --output out.csv --corrections checked.csv").status == 0
    assert "A page of 400x200,Mine" in Path("out.csv").read_text()


def test_a_folder_of_photos_without_it_and_a_table_with_it_are_refused(run, server):
    for flags in (
        "--input letters/b.jpg --prompt {text}",
        "--input reviews.csv --prompt {review} --ocr_model eyes",
    ):
        status, _, err = run(flags)
        assert (status, "--ocr_model" in err, server.requests) == (2, True, [])
    with pytest.raises(ConfigError, match="run_job"):
        beam_vllm.run(["a text"], "m", ocr_model="eyes")


@pytest.mark.parametrize("reader", ["eyes", None])
def test_a_pipeline_reads_scans_or_fails_their_rows(server, reader):
    handler = VLLMChatModelHandler("m", engine=Endpoint(server.url, dialect=VLLM()))
    with pipeline() as p:
        rows, _ = p | ReadRows("letters", keep_scans=True)
        outputs = rows | AddAnswers(handler, prompt="{text}", ocr_model=reader)
        _ = tuple(outputs) | WriteRows("out.jsonl")
    texts = {row["path"]: row["text"] for row in read_jsonl("out.jsonl")}
    assert texts == (TEXTS if reader else dict(list(TEXTS.items())[3:]))


def test_a_damaged_picture_fails_and_pages_as_rows_are_refused(run):
    Path("letters/f.png").write_text("Not found")
    assert run(JOB).status == 3 and "f.png" in read_jsonl("out.failed.jsonl")[0]["error"]
    assert run(f"{JOB} --input_format pages --output pages.jsonl").status == 2
