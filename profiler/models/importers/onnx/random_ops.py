"""Random ops as functions of uniform draws, alike in a build and in the model that checks it."""

import zlib
from collections.abc import Callable
from math import tau

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from ....emitters.draws import PERIOD, held_draws
from .plain_editor import PlainEditor
from .writer import FLOAT, INT64, Writer, discard, dtype_of, rank_of, rule

Draw = Callable[[Writer, Value, int], Value]
"""Given a tensor and the number of a stream, it writes uniform draws of that tensor's shape."""
_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")


def fresh_draws(w: Writer, like: Value, stream: int) -> Value:
    result = w.RandomUniformLike(like, dtype=int(FLOAT))
    result.producer().meta["stream"] = stream
    return result


@rule("RandomUniformLike")
def numbered_draws(w: Writer, like: Value, **_: object) -> Value | None:
    if "stream" not in w.node.meta:
        return None
    rank_of(like)
    result = w.write("RandomDraws", like, stream=w.node.meta["stream"], is_final=True)
    result.type, result.shape = ir.TensorType(FLOAT), like.shape
    return result


def draws_as_held(w: Writer, like: Value, stream: int) -> Value:
    places = w.Range(w.constant(0, INT64), w.Size(like), w.constant(1, INT64))
    return w.Reshape(w.Gather(held_draws(stream), w.Mod(places, PERIOD)), w.Shape(like))


def replace_random_ops(model: ir.Model, draw: Draw) -> None:
    if not any(
        node.op_type in _OPS
        for each in (model.graph, *model.functions.values())
        for node in each.all_nodes()
    ):
        return
    InlinePass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    editor = PlainEditor(model, "random")
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _OPS and not node.domain]
    for number, node in enumerate(nodes):
        with Writer(editor, node) as w:
            new, old = _computed(w, draw, number), node.outputs[0]
        new.name, new.type, new.shape = old.name, new.type or old.type, old.shape or new.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        discard(node)


def _computed(w: Writer, draw: Draw, number: int) -> Value:
    op, given = w.node.op_type, {name: each.value for name, each in w.node.attributes.items()}
    like = w.node.inputs[0] if w.node.inputs else w.full(list(given["shape"]), 0, FLOAT)
    first, second = (zlib.crc32(f"{number} {n} {given.get('seed')}".encode()) >> 1 for n in (0, 1))

    def uniform(stream: int) -> Value:
        draws = draw(w, like, stream)
        draws.type = ir.TensorType(FLOAT)
        return draws

    values = uniform(first)
    if op == "Bernoulli":
        values = w.Less(values, w.Cast(like, to=int(FLOAT)))
    elif op.startswith("RandomNormal"):  # Box and Muller's transform
        normal = w.Sqrt(w.Log(values) * -2) * w.Cos(uniform(second) * tau)
        values = normal * given.get("scale", 1.0) + given.get("mean", 0.0)
    else:
        values = values * (given.get("high", 1.0) - given.get("low", 0.0)) + given.get("low", 0.0)
    return w.Cast(values, to=given.get("dtype") or int(dtype_of(like)))
