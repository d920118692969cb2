"""Requests that share a long prefix share a data-parallel replica, and no replica is idle."""

import collections
import random

from beam_vllm import VLLMChatModelHandler, run
from beam_vllm.engines import Command

# It answers with the rank that was asked for, and holds the rows until all are open.
_SERVER = """
import sys, threading
from tests.http_server import Server, answer
server, together = Server(sys.argv[1]), threading.Barrier(int(sys.argv[2]))
def intercept(request):
    request.is_probe or together.wait()
    return answer(request, request.headers.get("X-data-parallel-rank", "any"))
server.intercept = intercept
server.serve_forever()
"""


def text(seed):
    return random.Random(seed).randbytes(600).hex()


def ranks(prompts, folder, *flags):
    (folder / "serve.py").write_text(_SERVER)
    argv = ["{python}", folder / "serve.py", "{socket}", str(len(prompts)), *flags]
    handler = VLLMChatModelHandler("m", engine=Command(argv), max_in_flight=len(prompts))
    return [row["answer"] for row in run(prompts, handler)]


def test_a_documents_questions_share_a_replica_behind_a_common_instruction(tmp_path):
    prompts = [f"{text(-1)} {text(n // 4 + 2)} Question {n}?" for n in range(128)]
    given = ranks(prompts, tmp_path, "--data-parallel-size", "4")
    assert all(len(set(given[n : n + 4])) == 1 for n in range(0, 128, 4))
    assert collections.Counter(given) == dict.fromkeys("0123", 32)


def test_one_large_group_is_spread_and_short_prompts_are_left_to_the_server(tmp_path):
    prompts = ["Short.", *(f"{text(0)} Question {n}?" for n in range(120))]
    short, *given = ranks(prompts, tmp_path, "--data-parallel-size", "4")
    assert (short, collections.Counter(given)) == ("any", dict.fromkeys("0123", 30))


def test_no_rank_is_named_where_the_server_may_not_reach_them_all(tmp_path):
    flags = ["--data-parallel-size", "4", "--data-parallel-size-local", "2"]
    assert ranks([text(0)], tmp_path, *flags) == ["any"]
