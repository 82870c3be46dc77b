"""Random operations of ragged sizes, and kernels that crash on any access out of bounds."""

import random

from profiler import Operation, ProfilerError
from profiler.emitters.builder import variable
from profiler.emitters.vectors import Vectors


def checked(code, buffer, count):
    """Move a pointer far outside the address space unless `count` elements lie in its binding."""
    below, above = -buffer.start, buffer.start + count - buffer.size
    excess = code.minimum(code.maximum(code.maximum(below, above), 0), 1)
    return buffer + excess * 2**56


def check_bounds(monkeypatch):
    """Unlike a guard page, this sees one element too many, and between scratch buffers too."""
    load, store, broadcast, operand = (
        getattr(Vectors, name) for name in ("load", "store", "broadcast", "operand")
    )

    def checked_load(code, source, valid=None, lanes=0):
        count = (lanes or code.lanes) if valid is None else valid
        return load(code, checked(code, source, count), valid, lanes)

    def checked_store(code, vector, to, valid=0, lanes=0):
        store(code, vector, checked(code, to, valid or lanes or code.lanes), valid, lanes)

    def checked_operand(code, source, element, valid, mask=None):
        if mask and valid is not None:
            ones = code.cast("arith.extui", mask, (code.lanes, "i1"), (code.lanes, "i32"))
            total = code.value(
                "n", f"vector.reduction <add>, {ones} : {code.type_of('i32')} into i32"
            )
            count = variable(code.value("n", f"arith.index_cast {total} : i32 to index"))
            source = checked(code, source, count)
        return operand(code, source, element, valid, mask)

    monkeypatch.setattr(Vectors, "load", checked_load)
    monkeypatch.setattr(Vectors, "store", checked_store)
    monkeypatch.setattr(Vectors, "operand", checked_operand)
    monkeypatch.setattr(
        Vectors, "broadcast", lambda code, at: broadcast(code, checked(code, at, 1))
    )


def _name(pick, family):
    def size(high):
        return pick.choice([1, 2, pick.randint(1, high), pick.randint(1, high), high])

    def rows(high):
        return pick.choice([size(high), size(high), f"{pick.randint(1, 2)}..{size(high) + 2}"])

    def optional(*words):
        return "".join(f"_{word}" for word in words if pick.random() < 0.5)

    def pair(low, high):
        return f"{pick.randint(low, high)}x{pick.randint(low, high)}"

    channels = size(19)
    image = f"nhwc_{rows(2)}x{size(9)}x{size(11)}x"
    steps = f"s{pair(1, 3)}_p{pair(0, 1)}x{pair(0, 2)}_d{pair(1, 2)}"
    window, ending = f"{pair(1, 3)}_{steps}", optional("const", "bias", "add")
    floats = pick.choice(["f32", "f32", "f16_f32", "bf16_f32", "bf16"])
    product = f"{rows(21)}x{size(70)}x{size(75)}"
    quantized = pick.choice(["ui8_i8_f32", "i8_ui8_i32_zp", "ui8_ui8_ui8_zp"]) + "_const"
    blocks = pick.choice(["i8_ui4", "i8_i8", "f32_i4"])
    left, right = pick.choices("tn", k=2)
    own, result = pick.choice([("f32",) * 2, ("f64",) * 2, ("i8", "i32"), ("bf16", "f32")])
    winograd = f"{image}{channels + 7}_{size(40)}x3x3_p{pair(0, 2)}"
    attention = f"{rows(2)}x4x{rows(9)}x{pick.choice(['1..40', 9, 37])}x{size(20)}_kv2_v{size(20)}"
    return {
        "matmul": f"matmul_{product}_{own}{left}_{own}{right}_{result}t{ending}",
        "batch": f"batch_matmul_2x{product}_{floats}{ending}",
        "conv": f"conv2d_{image}{channels}_{size(40)}x{window}_{floats}{ending}",
        "grouped": f"conv2d_{image}{2 * channels}_32x{window}_g2_{floats}{ending}",
        "transposed": f"conv2d_transpose_{image}{channels}_5x{pair(2, 4)}_s2_p{pair(0, 1)}_f32",
        "winograd": f"conv2d_{winograd}_f32_const_bias",
        "depthwise": f"depthwise_conv2d_{image}{channels}_{window}_f32{ending}",
        "pool": f"avg_pool2d_{image}{size(40)}_{window}_f32",
        "attention": f"attention_{attention}_f32{optional('causal', 'mask')}_safe",
        "rows": f"{pick.choice(['softmax', 'layer_norm', 'rms_norm'])}_{rows(5)}x{size(99)}_f32",
        "rotary": f"rotary_{rows(5)}x{2 * size(40)}_f32",
        "integer": f"quantized_matmul_{product}_{quantized}",
        "integer_conv": f"quantized_conv2d_{image}{channels}_{size(40)}x{window}_{quantized}",
        "integer_winograd": f"quantized_conv2d_{winograd}_{quantized}",
        "blocks": f"block_matmul_{rows(9)}x{size(40)}x64_{blocks}_b32_zp",
        "rounding": f"block_matmul_{rows(9)}x{size(40)}x96_f32_ui4_b32_rms_norm_rounded_gated",
        "cached": f"cached_attention_{rows(2)}x4x{rows(9)}x{size(40)}x6_kv2_r4_w5_f16_f32",
    }[family]


FAMILIES = (
    *("matmul", "batch", "conv", "grouped", "transposed", "winograd", "depthwise", "pool"),
    *("attention", "rows", "rotary", "integer", "integer_conv", "integer_winograd", "blocks"),
    *("rounding", "cached"),
)


def ragged_operation(seed):
    pick = random.Random(seed)
    while True:
        try:
            return Operation.parse(_name(pick, FAMILIES[seed % len(FAMILIES)]))
        except ProfilerError as error:
            if "does not fit" not in str(error):
                raise
