"""Plays any engine's server. Its answer is a record of how it was started and what it was sent."""

import http.server
import json
import os
import socketserver
import sys


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        text = json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "key": key, "body": body})
        choice = {"index": 0, "text": text, "message": {"role": "assistant", "content": text}}
        self._send(
            {"choices": [choice | body.get("answer_with", {})], "data": [{"embedding": [1]}]}
        )

    def _send(self, reply):
        data = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    flags = dict(zip(sys.argv, sys.argv[1:], strict=False))
    if "--port" in flags:
        server = http.server.ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Handler)
    else:
        server = socketserver.ThreadingUnixStreamServer(
            flags.get("--uds") or flags["--host"], Handler
        )
    server.serve_forever()
