import http.server
import json
import pathlib
import shlex
import threading
import time
from typing import NamedTuple

import apache_beam as beam
import pytest

from beam_vllm._cli.main import main


class EchoServer(http.server.ThreadingHTTPServer):
    """Answers with the prompt in capitals, and keeps the bodies that it was sent."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Echo)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies = []
        self.keys = set()
        self.respond = str.upper

    def handle_error(self, request, client_address):
        """A client that was killed is no fault of the server's."""


class _Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"object": "list", "data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.path.startswith("/v1/"):
            return self._send(404, {})
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["authorization"])
        if "input" in body:
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            data = [{"index": n, "embedding": [float(len(t)), 0.5]} for n, t in enumerate(texts)]
            return self._send(200, {"data": data, "usage": {"prompt_tokens": 1}})
        prompt = str(body["messages"][-1]["content"] if "messages" in body else body["prompt"])
        if "too long" in prompt:
            return self._send(400, {"error": {"message": "The prompt is too long."}})
        text = self.server.respond(prompt)
        choice = {"message": {"role": "assistant", "content": text}}
        choice = choice if "messages" in body else {"text": text}
        reason = "length" if "ramble" in prompt else "stop"
        reply = {
            "id": "0",
            "object": "chat.completion" if "messages" in body else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
            "choices": [{"index": 0, "finish_reason": reason, **choice}],
            "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5},
        }
        self._send(200, reply)

    def _send(self, status, reply):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with EchoServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `beam-vllm run` with exactly the given flags, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    pathlib.Path("reviews.csv").write_text("id,Review\n007,très {bon}\nNA,loud\n", "utf-8")

    def cli(flags):
        status = main(["run", *shlex.split(flags)])
        return Outcome(status, *capsys.readouterr())

    return cli


@pytest.fixture
def run(cli, server):
    """As `cli`, with the model, the echo server and a default output filled in."""
    usual = f"--model m --engine {server.url} --engine_arg dialect=vllm --output out.jsonl"
    return lambda flags: cli(f"{usual} {flags}")


@pytest.fixture
def submitted_job(monkeypatch):
    """Takes the place of any runner. Gains a job's options and `graph` when one is submitted."""
    job = {}

    class Recorder(beam.runners.PipelineRunner):
        def run_pipeline(self, pipeline, options):
            job.update(options.get_all_options(), graph=pipeline.to_runner_api())
            raise RuntimeError("The job was recorded, and not run.")

    monkeypatch.setattr(
        "beam_vllm._cli.pipeline.Pipeline", lambda options: beam.Pipeline(Recorder(), options)
    )
    return job
