"""Who wins a final race: the best tuned build, or the best of IREE's stock modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Generic

from .evaluation import Evaluator, Rounds
from .statistics import MIN_ROUNDS, Speedup
from .trial import Label, Trial

MOST_ROUNDS = 60
# Each look at the samples is a chance to be fooled, so looks are few: each has this many times
# the rounds of the last.
_GROWTH = 3
# An interval within this of 1 shows that the two are level.
_LEVEL = 0.03
# A build that takes this many times as long as both leaders sits the further rounds out.
_OUT_OF_THE_RUNNING = 1.5


def allowance_for(budget: float) -> float:
    """The seconds that an undecided race may go on past its budget."""
    return 3 + budget / 10


@dataclass(frozen=True)
class Verdict(Generic[Label]):
    winner: Trial[Label]
    best_stock: Trial[Label] | None
    tuned_vs_stock: Speedup | None
    """The best tuned build over the best stock mode, whichever won; None without both."""
    is_conclusive: bool = True
    """If not, the winner is only the better estimate."""


def judge(
    tuned: Sequence[Trial[Label]], stock: Sequence[Trial[Label]], plain_lead: float = inf
) -> Verdict[Label] | None:
    """None when nothing works. IREE's default comes first in `stock`. A tuned build that has
    `plain_lead` in every round needs no more of them."""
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
    is_level = gain.low >= 1 - _LEVEL and gain.high <= 1 + _LEVEL
    rounds = min(len(each.timing.samples) for each in (challenger, rival))
    is_conclusive = rounds >= MIN_ROUNDS and (is_level or not gain.is_tie)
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
    """By ratios to `beside`, since medians of ratios to another might rank them otherwise."""
    return max(trials, key=lambda each: getattr(each.speedup_over(beside), "ratio", 0))
