"""What a row holds while it waits."""

import tracemalloc

from beam_vllm._tasks.task import encode


def test_an_encoded_embedding_takes_little_more_memory_than_its_length():
    vector = [number / 7 for number in range(4096)]
    tracemalloc.start()
    try:
        data = encode({"embedding": vector})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(data) <= held < 2 * len(data)
