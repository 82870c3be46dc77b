"""Checking a model whose outputs jump with the last bits of some values inside it.

Two right builds of such a model share no outputs. So a second entry point, the witness, shows what
ours has in front of each jump. The reference has to agree with that, and goes on from those bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...core.arrays import Array
from ...measure.verify import mismatch
from ...operations.cases import Case
from ..dataflow import Probe
from ..samples import nudged
from ..sources import Source
from .references import WrongModelError, with_sensitivity

Call = Callable[[list[Array]], Sequence[Array]]


def continued(
    cases: Sequence[Case], source: Source, cuts: Sequence[str], witness: Call
) -> list[Case]:
    """Expect the outputs that the source gives when it goes on from the witness's values, which
    are the last of its results. Raise an error unless it agrees with those values."""
    ours, probe = [witness(list(case.inputs)) for case in cases], Probe(cuts, cuts)
    held = [own[-len(cuts) :] for own in ours]
    calls = [[*case.inputs, *own] for case, own in zip(cases, held, strict=True)]
    whole = [
        replace(case, expected=values)
        for case, values in zip(cases, source.probed(calls, probe), strict=True)
    ]
    if any(map(mismatch, whole, ours)):
        calls = [[*map(nudged, c.inputs), *own] for c, own in zip(cases, held, strict=True)]
        whole = with_sensitivity(whole, source.probed(calls, replace(probe, is_nudged=True)))
    for case, own in zip(whole, held, strict=True):
        for name, ours_there, wanted in zip(cuts, own, case.expected[-len(cuts) :], strict=True):
            if problem := mismatch(replace(case, expected=[wanted]), [ours_there]):
                raise WrongModelError(f"at the value {name!r}, {problem}")
    return [replace(case, expected=case.expected[: -len(cuts)]) for case in whole]
