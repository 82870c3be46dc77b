"""A decoder's layer as ONNX Runtime GenAI exports it: few operations, and the source's values."""

import numpy as np
import pytest
from model_support import (
    RANDOM,
    assert_close,
    builds_of,
    built,
    kinds_in,
    node,
    onnx_model,
    reals,
    run,
    source_outputs,
)

import profiler

OUTPUTS = ["y", "present.0.key", "present.0.value"]
PASTS = ["past_key_values.0.key", "past_key_values.0.value"]


def fused(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def attention(inputs, output, **attributes):
    inputs, outputs = f"{inputs} {' '.join(PASTS)} last total cos sin", [output, *OUTPUTS[1:]]
    heads = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    return fused("GroupQueryAttention", inputs, " ".join(outputs), **heads, **attributes)


def lengths(last, total):
    return {"last": np.int32(last), "total": np.array(total, np.int32)}


@pytest.mark.slow
def test_a_layer_is_five_operations_and_its_cache_stays_in_place(tmp_path):
    weights = {"gain": reals(64), "cos": reals(40, 16), "sin": reals(40, 16)}

    def product(name, x, n=64, k=64, bias="-"):
        weights[f"{name}_bits"] = RANDOM.integers(0, 256, (n, k // 32, 16), np.uint8)
        weights[f"{name}_scales"] = np.rint(reals(n, k // 32) * 64) / 1024
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return fused("MatMulNBits", f"{x} {name}_bits {name}_scales - - {bias}", name, **sizes)

    weights |= {"bias": reals(64), "half": reals(32)}
    nodes = [
        node("SimplifiedLayerNormalization", "x gain", "a"),
        product("q", "a", bias="bias"),
        product("k", "a", 32),
        product("v", "a", 32),
        node("Add", "k half", "keys"),
        node("Add", "half v", "values"),
        attention("q keys values", "heads"),
        product("out", "heads", 64),
        fused("SkipSimplifiedLayerNormalization", "x out gain", "b - - sum"),
        product("gate", "b", 64),
        product("up", "b", 64, bias="bias"),
        fused("QuickGelu", "gate", "open", alpha=1.0),
        node("Mul", "open up", "hidden"),
        product("down", "hidden", 64),
        node("Add", "sum down"),
    ]
    inputs = {"x": (np.float32, [1, "new", 64]), **lengths([0], 1)}
    inputs |= dict.fromkeys(PASTS, (np.float32, [1, 1, "past", 32]))
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, OUTPUTS, opset=21)
    samples = [reals(1, 3, 64), *lengths([4], 5).values(), reals(1, 1, 2, 32), reals(1, 1, 2, 32)]
    result = built(path, tmp_path, *samples, dims={"new": "1..9", "past": "0..30"})
    assert kinds_in(result) == {"block_matmul", "cached_attention"}
    assert {op.name.split("_b32_sbf16_")[1] for op in result.ops if "matmul" in op.name} == {
        "rms_norm_rounded_bias",
        "rounded_add",
        "rms_norm_rounded_gated_silu",
    }
    session = profiler.load(tmp_path / "out").session()
    pasts, total = dict.fromkeys(PASTS, reals(1, 1, 0, 32)), 0
    for new in (9, 1, 2, 5, 1):
        feed = {"x": reals(1, new, 64), **lengths([total + new - 1], total := total + new)}
        with pytest.raises(profiler.ProfilerError, match="sum of the past and new lengths"):
            session.run(feed | {"last": feed["last"] + 1})
        y, *presents = source_outputs(path, **feed, **pasts)
        pasts = dict(zip(PASTS, presents, strict=True))
        assert_close([session.run(feed)["y"]], [y], 5e-3)  # A rounding may flip.


@pytest.mark.slow
def test_unequal_sequences_is_right_in_our_build_and_iree_s(tmp_path, compiler):
    nodes = [attention("q k v", "y", softcap=2.0, local_window_size=5, scale=0.7)]
    inputs = {n: (np.float32, [2, "new", w]) for n, w in (("q", 64), ("k", 32), ("v", 32))}
    inputs |= lengths([0, 0], 1) | {name: reals(2, 1, 12, 32) for name in PASTS}
    weights = {"cos": reals(20, 16), "sin": reals(20, 16)}
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, OUTPUTS, opset=21)
    assert kinds_in(built(path, tmp_path, dims={"new": "1..7"})) == {"cached_attention"}
    stock = builds_of(path, tmp_path, compiler, {"new": (1, 7)}).stock()["default"]
    (build,) = compiler.for_models().build([stock])
    for new, last, total in ((1, [12, 3], 13), (1, [0, 7], 13)):
        feed = {"q": reals(2, new, 64), "k": reals(2, new, 32), "v": reals(2, new, 32)}
        feed |= lengths(last, total) | {name: inputs[name] for name in PASTS}
        expected = source_outputs(path, **feed)
        assert_close(profiler.load(tmp_path / "out")(*feed.values()), expected)
        assert_close(run(compiler.cache.path(build), *feed.values()), expected)


@pytest.mark.slow
def test_keys_are_skipped_only_where_a_run_time_mask_leaves_them_no_weight(tmp_path):
    nodes = [
        node("Transpose", "k", "across", perm=[0, 2, 1]),
        node("MatMul", "q across", "products"),
        node("Where", "seen products lowest", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v"),
    ]
    seen = np.tri(12, 300, 100, bool)[None].copy()
    seen[0, 9], seen[0, 1, 299] = False, True
    feed = {"q": reals(1, 12, 8), "k": reals(1, 300, 8), "v": reals(1, 300, 8), "seen": seen}
    path = onnx_model(tmp_path / "m.onnx", nodes, feed, {"lowest": np.finfo(np.float32).min})
    assert kinds_in(built(path, tmp_path)) == {"attention"}
    model = profiler.load(tmp_path / "out")
    assert_close(model(**feed), source_outputs(path, **feed))
    feed["seen"] = np.tri(12, 300, 100, bool)[None]
    expected = source_outputs(path, **feed)
    feed["v"][0, 200:] = np.nan  # No tile reads these.
    assert_close(model(**feed), expected)
