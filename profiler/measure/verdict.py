"""Deciding who wins a final race: the best tuned build, or the best of IREE's stock modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Generic

from .evaluation import Evaluator, Rounds
from .statistics import MIN_ROUNDS, Speedup
from .trial import Label, Trial

MOST_ROUNDS = 60
# Each test of the samples risks a false positive, so tests are few: each has this many times the
# rounds of the last.
_GROWTH = 3
# An interval within this of 1 shows a tie.
_TIE_MARGIN = 0.03
# A build that takes this many times as long as both leaders is left out of further rounds.
_OUT_OF_THE_RUNNING = 1.5


def allowance_for(budget: float) -> float:
    """Return the seconds that an undecided race may go on past its budget."""
    return 3 + budget / 10


@dataclass(frozen=True)
class Verdict(Generic[Label]):
    winner: Trial[Label]
    best_stock: Trial[Label] | None
    tuned_vs_stock: Speedup | None
    """This compares the best tuned build with the best stock mode, if the race had both."""
    is_conclusive: bool = True
    """The winner of an inconclusive race only has the better estimate."""


def judge(
    tuned: Sequence[Trial[Label]], stock: Sequence[Trial[Label]], plain_lead: float = inf
) -> Verdict[Label] | None:
    """Judge the samples so far, or return None if no build works.

    IREE's default must come first in `stock`. A tuned build that leads by the ratio `plain_lead` in
    every round wins without further rounds.
    """
    tuned, stock = (
        [t for t in side if t.is_running and t.timing.samples] for side in (tuned, stock)
    )
    if not tuned or not stock:
        if not (everyone := tuned or stock):
            return None
        winner = _fastest(everyone, everyone[0])
        return Verdict(winner, winner if stock else None, None)
    challenger = _fastest(tuned, tuned[0])
    rival = _fastest(stock, challenger)
    gain = challenger.speedup_over(rival)
    assert gain
    is_close_tie = gain.low >= 1 - _TIE_MARGIN and gain.high <= 1 + _TIE_MARGIN
    rounds = min(len(each.timing.samples) for each in (challenger, rival))
    is_conclusive = rounds >= MIN_ROUNDS and (is_close_tie or not gain.is_tie)
    is_conclusive = is_conclusive or gain.low >= plain_lead
    if gain.is_faster if is_conclusive else gain.ratio > 1:
        return Verdict(challenger, rival, gain, is_conclusive)
    winner = _fastest(stock, stock[0])
    return Verdict(winner, winner, challenger.speedup_over(winner), is_conclusive)


def decide(
    evaluator: Evaluator,
    tuned: Sequence[Trial[Label]],
    stock: Sequence[Trial[Label]],
    rounds: Rounds,
    allowance: float,
    beside: Sequence[Trial[Any]] = (),
    plain_lead: float = inf,
) -> Verdict[Label] | None:
    """Race, and go on for up to `allowance` more seconds while the verdict is not conclusive."""
    field = [*tuned, *stock]
    evaluator.race([*field, *beside], rounds, with_drift_probe=True)
    deadline = max(evaluator.clock(), rounds.deadline) + allowance
    while (verdict := judge(tuned, stock, plain_lead)) and not verdict.is_conclusive and allowance:
        field = [each for each in field if each.is_running]
        sides = ([each.timing.seconds for each in field if each in side] for side in (tuned, stock))
        slower_leader = max(min(side, default=0) for side in sides)
        field = [t for t in field if t.timing.seconds <= _OUT_OF_THE_RUNNING * slower_leader]
        done = max((len(each.timing.samples) for each in field), default=MOST_ROUNDS)
        more = min(_GROWTH * done, MOST_ROUNDS) - done
        evaluator.race(field, Rounds(0, more, deadline), with_drift_probe=True)
        if all(len(each.timing.samples) <= done for each in field):
            return judge(tuned, stock, plain_lead)
    return verdict


def _fastest(trials: Sequence[Trial[Label]], beside: Trial[Label]) -> Trial[Label]:
    """Rank trials by their ratios to `beside`. Another baseline might give another order."""
    return max(trials, key=lambda each: getattr(each.speedup_over(beside), "ratio", 0))
