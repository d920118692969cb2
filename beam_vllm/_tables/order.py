"""Puts the stages of several questions in one order, which loads each model as seldom as it can."""

import collections
from collections.abc import Collection, Mapping, Sequence

from beam_vllm._tables.stages.base import Stage
from beam_vllm._tables.stages.model import AskModel, AskTogether

# For each question, the stages that it has yet to go through.
_Left = Mapping[str, Sequence[Stage]]


def in_turns(stages: _Left, needs: Mapping[str, Collection[str]], loaded: str) -> list[Stage]:
    """Returns all the stages in an order with the fewest turns of models.

    Args:
        stages: Each question's own, in their order.
        needs: For each question, those that must be finished before its first stage.
        loaded: The turn that is under way before all these, or "".
    """
    # A job has few models, so this tries every order of their turns, the shortest first.
    orders, seen = collections.deque([_take_turn(loaded, stages, needs)]), set()
    while True:
        done, left = orders.popleft()
        if not any(left.values()):
            return done
        for turn in dict.fromkeys(stage.turn for stage in _next_stages(left, needs)):
            more, rest = _take_turn(turn, left, needs)
            if (progress := tuple(map(len, rest.values()))) not in seen:
                seen.add(progress)
                orders.append(([*done, *more], rest))


def _next_stages(left: _Left, needs: Mapping[str, Collection[str]]) -> list[Stage]:
    return [own[0] for name, own in left.items() if own and not any(left[n] for n in needs[name])]


def _take_turn(
    turn: str, left: _Left, needs: Mapping[str, Collection[str]]
) -> tuple[list[Stage], _Left]:
    """Returns all the stages that can run while one model is loaded, and what is then left."""
    done: list[Stage] = []
    while ready := [one for one in _next_stages(left, needs) if one.turn in ("", turn)]:
        # The model is asked last, so that as many questions as possible are asked together.
        asking = [one for one in ready if isinstance(one, AskModel)]
        ready = [one for one in ready if one not in asking] or ready
        done += [AskTogether(asking)] if ready == asking and asking[1:] else ready
        left = {name: own[1:] if own and own[0] in ready else own for name, own in left.items()}
    return done, left
