"""The lines that end a run."""

from typing import Any

from tqdm import tqdm

from beam_vllm._cli.console import say

_MAX_MESSAGE_CHARS = 400


def report(summary: dict[str, Any], resumed: int, seconds: float) -> None:
    failed: dict[str, int] = summary["failed"]
    saved = f" ({resumed:,} from the checkpoint)" if resumed else ""
    say(
        f"Done in {tqdm.format_interval(seconds)}: {summary['answered']:,} answered{saved}, "
        f"{sum(failed.values()):,} failed, {summary['cut_off']:,} cut off."
    )
    if summary["prompt_tokens"] or summary["completion_tokens"]:
        tokens = "Tokens:   {prompt_tokens:,} in prompts, {completion_tokens:,} in answers"
        say(tokens.format_map(summary))
    first, *others = summary["files"]
    say(f"Answers:  {first}" + (f" to {others[-1]}" if others else ""))
    if failed:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(failed.items()))
        say(f"Failures: {summary['failed_file']} ({kinds})")
        say(f"          The first: {summary['first_failure'][:_MAX_MESSAGE_CHARS]}")
    if summary["cut_off"]:
        say(
            'Answers that were cut off have finish_reason "length". To lengthen them, raise '
            "--max_tokens."
        )
