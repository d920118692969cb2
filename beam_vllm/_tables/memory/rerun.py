"""Decides what a run does with the output of an earlier one. It reads no file."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from beam_vllm._core import set_to
from beam_vllm._steps import describe_difference, differing

Settings = Mapping[str, str]  # A digest of each setting that decides the answers.
_RETRY_FAILED = set_to("retry_failed", True)


class Earlier(NamedTuple):
    """What is known of the earlier output."""

    exists: bool
    settings: Settings  # Those of the run that wrote it.
    rows: int
    is_repaired: bool  # It has answers that only the job's records hold.
    is_saved: bool  # The checkpoint still has what it had when the output was written.
    has_records: bool
    repaired_with: Sequence[Settings] = ()  # Those of every run whose answers a repair kept.


class Present(NamedTuple):
    """This run's settings, input and flags."""

    settings: Settings
    rows: int  # It is 0 if that is not known.
    has_other_prompts: bool  # Most of the earlier prompts are not among this run's.
    lacks_answered_rows: bool  # Most of the recorded answers are for rows that have gone.
    retry_failed: bool = False
    fresh: bool = False
    overwrite: bool = False
    may_differ: bool = False  # It is one of several questions, and another is as it was.


class Rerun(NamedTuple):
    """What a run does.

    With "ask", every row goes to the checkpoint and the model. "keep" goes on from the records.

    A refusal's `reason` follows the output's name, and its `advice` is a sentence.
    """

    action: Literal["ask", "keep", "refuse"]
    reason: str = ""
    advice: str = ""


def decide(old: Earlier, new: Present) -> Rerun:
    """Returns whether the run asks every row, keeps earlier answers, or is refused.

    Only a repair keeps the answers of other settings, and only `overwrite` may lose any. One of
    several questions may be edited without it, as the checkpoint keeps its old answers.
    """
    is_same_job = not all(
        differing(one, new.settings) for one in [old.settings, *old.repaired_with]
    )
    goes_on = old.is_repaired and is_same_job and not (new.fresh or new.overwrite)
    keeps = old.has_records and (new.retry_failed or goes_on)
    if new.overwrite or not (old.exists or keeps):
        return Rerun("keep" if keeps else "ask")

    if keeps and new.lacks_answered_rows:
        return Rerun("refuse", "has answers for rows that the input now mostly lacks")
    if not (keeps or is_same_job or new.may_differ):
        names = describe_difference(differing(old.settings, new.settings))[:-1]
        advice = f"{_RETRY_FAILED} keeps its answers and asks only for the rest. "
        if new.retry_failed:
            advice = "Run its own command once more, and then repair it. "
        return Rerun("refuse", f"holds the answers of another job: {names}", advice)
    if 0 < new.rows < old.rows:
        return Rerun("refuse", f"has {old.rows:,} rows, and this run has only {new.rows:,}")
    if keeps:
        return Rerun("keep")

    is_mixed = any(differing(one, new.settings) for one in old.repaired_with)
    if old.is_repaired and (is_mixed or not old.has_records):
        return Rerun("refuse", "has repaired answers, which this run would not give")
    # After a repair, the recorded prompts may be those of another template.
    if new.lacks_answered_rows if old.is_repaired else new.has_other_prompts:
        return Rerun("refuse", "holds the answers for another input")
    if not (new.fresh or old.is_saved):
        reason = "is finished, and its checkpoint no longer has its answers"
        return Rerun("refuse", reason, f"{_RETRY_FAILED} keeps them. ")
    return Rerun("ask")
