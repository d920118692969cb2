"""The command on s3:// and gs://, through Amazon's and Google's own clients, against emulators."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request

import pytest

from tests.network import require_no_network
from tests.support import wait_until

pytestmark = pytest.mark.platforms

ROWS = [f"row {number}" for number in range(200)]
PORT = 9023  # Nothing else is in this network.
URL = f"http://127.0.0.1:{PORT}"
# Made up, so that neither client looks for real ones.
AMAZON = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
GOOGLE = {"STORAGE_EMULATOR_HOST": URL, "NO_GCE_CHECK": "true", "GOOGLE_CLOUD_PROJECT": "test"}
GOOGLE_USER = {
    "type": "authorized_user",
    "expiry": "2999-01-01T00:00:00Z",
    **dict.fromkeys(("token", "refresh_token", "client_id", "client_secret"), "test"),
}


class S3:
    scheme, flags, variables = "s3", (f"--s3_endpoint_url={URL}",), AMAZON
    argv = ("-m", "moto.server", "-H", "127.0.0.1", "-p", str(PORT))
    deletes = r"DELETE /data/|POST /data/?\?delete"
    download = r"GET /data/out\.jsonl[ ?]"

    def __init__(self):
        import boto3

        self._bucket = boto3.resource("s3", endpoint_url=URL).create_bucket(Bucket="data")

    def write(self, name, data):
        self._bucket.put_object(Key=name, Body=data)

    def read(self, name):
        return self._bucket.Object(name).get()["Body"].read()

    def names(self):
        return sorted(file.key for file in self._bucket.objects.all())


class GCS:
    scheme, flags, variables = "gs", (), GOOGLE
    argv = ("-m", "gcp_storage_emulator", "start", "--in-memory", "-H127.0.0.1", f"--port={PORT}")
    deletes = r"DELETE /|POST /batch/"
    download = r"GET /download/storage/v1/b/data/o/out\.jsonl\?"

    def __init__(self):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        self._bucket = storage.Client("test", AnonymousCredentials()).create_bucket("data")

    def write(self, name, data):
        self._bucket.blob(name).upload_from_string(data)

    def read(self, name):
        return self._bucket.blob(name).download_as_bytes()

    def names(self):
        return sorted(blob.name for blob in self._bucket.list_blobs())


def is_up():
    with contextlib.suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL)


@pytest.fixture(params=[S3, GCS])
def store(request, tmp_path, monkeypatch):
    require_no_network()
    for name, value in (request.param.variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "user.json").write_text(json.dumps(GOOGLE_USER))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "user.json"))
    argv, log = [sys.executable, "-u", *request.param.argv], tmp_path / "emulator.log"
    with log.open("wb") as file, subprocess.Popen(argv, stdout=file, stderr=file) as emulator:
        try:
            wait_until(is_up, 120)
            store = request.param()
            store.log = log
            yield store
        finally:
            emulator.kill()


def job_on(store, server):
    """Writes an input of ROWS, and gives the command that answers it."""
    lines = "".join(json.dumps({"prompt": row}) + "\n" for row in ROWS)
    store.write("in/rows.jsonl", lines.encode())
    root = f"{store.scheme}://data"
    argv = [sys.executable, "-m", "beam_vllm", "run", "--model=m", f"--engine={server.url}"]
    return [*argv, f"--input={root}/in", f"--output={root}/out.jsonl", *store.flags]


def run_logged(store, argv):
    """The command's exit status, and what the emulator logged meanwhile."""
    start = os.path.getsize(store.log)
    return subprocess.run(argv).returncode, store.log.read_bytes()[start:].decode()


def test_a_killed_job_resumes_and_keeps_its_checkpoint(store, server):
    argv, killed = job_on(store, server), threading.Event()
    server.respond = lambda row: (row in ROWS[:120] or killed.wait()) and row.upper()

    def saved_answers():
        time.sleep(1)  # Asking without a pause would starve the job.
        parts = (store.read(name) for name in store.names() if "/answers-" in name)
        return sum(gzip.decompress(part).count(b"\n") - 1 for part in parts)

    with subprocess.Popen(argv) as job:
        try:
            wait_until(lambda: job.poll() is not None or saved_answers() == 120, 240)
            assert job.poll() is None
        finally:
            job.kill()
            killed.set()
    for number in range(30):  # As a long job would leave, when it is killed.
        store.write(f".out.jsonl.parts/{number}", b"rows")
    store.write(".out.jsonl.parts-of-mine", b"kept")

    server.requests.clear()
    status, log = run_logged(store, argv)
    assert (status, sorted(request.prompt for request in server.requests)) == (
        0,
        sorted(ROWS[120:]),
    )
    answers = [json.loads(line)["answer"] for line in store.read("out.jsonl").splitlines()]
    assert (answers, saved_answers()) == ([row.upper() for row in ROWS], len(ROWS))
    assert [name for name in store.names() if "/answers-" not in name] == [
        ".out.jsonl.job.json",
        ".out.jsonl.parts-of-mine",
        ".out.jsonl.records.zst",
        "in/rows.jsonl",
        "out.jsonl",
    ]
    assert 0 < len(re.findall(store.deletes, log)) < 15


def test_an_edited_output_is_kept_and_an_unedited_one_is_not_downloaded(store, server):
    argv = job_on(store, server)
    for _ in range(2):
        status, log = run_logged(store, argv)
        assert (status, re.findall(store.download, log)) == (0, [])
    written = store.read("out.jsonl")
    store.write("out.jsonl", edited := written.replace(b"ROW 7", b"MINE7"))
    status, log = run_logged(store, argv)
    assert (status, store.read("out.jsonl")) == (2, edited)
    assert re.search(store.download, log)
    store.write("out.jsonl", written)
    assert (run_logged(store, argv)[0], len(server.requests)) == (0, len(ROWS))


def test_a_try_needs_none_of_beams_flags_to_reach_a_bucket(store, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", URL)
    store.write("in.txt", b"Hi")
    root = f"{store.scheme}://data"
    argv = [sys.executable, "-m", "beam_vllm", "run", "--model=m", f"--engine={server.url}"]
    argv += [f"--input={root}/in.txt", f"--checkpoint_dir={root}/saved", "--limit=1"]
    assert [json.loads(subprocess.check_output(argv))["answer"] for _ in range(2)] == ["HI", "HI"]
    assert [request.prompt for request in server.requests if not request.is_probe] == ["Hi"]
