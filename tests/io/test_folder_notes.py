"""A dataset's README is no row of it."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.test_documents import _in_own_folder  # noqa: F401
from tests.io.test_read_rows import read
from tests.io.test_read_sources import save


def texts(**settings):
    return [row["text"] for row in read("in", **settings)[0]]


@pytest.mark.parametrize("input_format", [None, "parquet"])
def test_notes_beside_tables_are_left_out_and_named(caplog, input_format):
    save({"in/README.md": "# Reviews", "in/LICENSE": "Free", "in/.gitattributes": "* lfs"})
    Path("in/data").mkdir()
    pq.write_table(pa.table({"text": ["Good", "Bad"]}), "in/data/train.parquet")
    assert texts(input_format=input_format) == ["Good", "Bad"]
    assert "Leaving out in/LICENSE, in/README.md" in caplog.text


def test_any_other_document_beside_tables_is_a_row():
    save({"in/a.md": "Letter", "in/b.csv": "id,text\n1,Good"})
    assert texts() == ["Letter", "Good"]


def test_among_documents_a_readme_is_one_of_them():
    save({"in/README.md": "About", "in/a.md": "Letter"})
    assert texts() == ["About", "Letter"]
    save({"in/b.csv": "a,b"})
    assert texts(input_format="document") == ["About", "Letter", "a,b"]
