"""Streams an answer from the shared server, and times its first token."""

import argparse
import time

from beam_vllm import VLLMChatModelHandler


def main(model: str) -> None:
    with VLLMChatModelHandler(model).client() as client:
        asked_at, first_token_after = time.monotonic(), None
        for chunk in client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": "Why is the sea salty?"}],
            max_tokens=30,
            temperature=0,
            stream=True,
        ):
            if text := chunk.choices[0].delta.content:
                first_token_after = first_token_after or time.monotonic() - asked_at
                print(text, end="", flush=True)
    print(f"\nFirst token after {first_token_after:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
