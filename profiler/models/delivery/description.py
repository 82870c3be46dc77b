"""Converting between the tuner's view of a model and its description in model.json."""

from collections.abc import Sequence
from dataclasses import asdict

from ...core.target import Target
from ...results.tuned_json import TunedTarget, target_of
from ...runtime.description import DescribedInput, DescribedTarget, ModelDescription
from ..signature import Input, Sizes


def stored_target(target: DescribedTarget) -> Target:
    return target_of(TunedTarget(**asdict(target)))


def stored_inputs(description: ModelDescription, function: str) -> list[Input] | None:
    described = description.functions[function]
    if described is None:
        return None
    declared = [Input.declared(each.name, each.shape, each.element) for each in described]
    return Sizes(description.ranges).fix(declared, list(description.ranges))


def described_inputs(inputs: Sequence[Input]) -> list[DescribedInput]:
    return [
        DescribedInput(
            name=each.name,
            shape=[
                s if isinstance(s, int) else name
                for s, name in zip(each.shape, each.dims, strict=True)
            ],
            element=each.element,
        )
        for each in inputs
    ]
