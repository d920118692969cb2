"""Notes that any process on this machine can add to, for jobs whose workers are elsewhere."""

import json
import os


class Ledger:
    def __init__(self, folder):
        self.folder = folder

    def add(self, value, page):
        with open(self.folder / page, "a") as file:
            file.write(json.dumps([os.getpid(), value]) + "\n")
        return value

    def values(self, page):
        return sorted(value for _, value in self._entries(page))

    def pids(self, page):
        return {pid for pid, _ in self._entries(page)}

    def _entries(self, page):
        path = self.folder / page
        return map(json.loads, path.read_text().splitlines() if path.exists() else [])
