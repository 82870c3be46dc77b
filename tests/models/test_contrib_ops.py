"""ONNX Runtime's own ops, attribute by attribute, against ONNX Runtime."""

import numpy as np
import pytest
from model_support import RANDOM, built, node, onnx_model, reals, source_outputs

pytestmark = pytest.mark.slow
MICROSOFT = "com.microsoft"


def compare(folder, cases, arrays, weights=()):
    """A case is an op, its inputs, its attributes, and maybe which of its results to take."""
    nodes = []
    for number, (op, inputs, attributes, *taken) in enumerate(cases):
        marks = enumerate(taken[0] if taken else "y")
        names = " ".join("-" if mark == "-" else f"{op}{number}.{place}" for place, mark in marks)
        domain = "" if op == "SimplifiedLayerNormalization" else MICROSOFT
        nodes.append(node(op, inputs, names, domain=domain, **attributes))
    names = [name for each in nodes for name in each.output if name]
    path = onnx_model(folder / "model.onnx", nodes, arrays, weights, names)
    outputs, expected = built(path, folder).load().run(arrays), source_outputs(path, **arrays)
    for name, wanted in zip(names, expected, strict=True):
        np.testing.assert_allclose(outputs[name], wanted, 1e-4, 2e-5, err_msg=name, strict=True)


def test_activations_norms_and_fused_products(tmp_path):
    embed = "ids segments words places kinds gain shift"
    window = {"pads": [1, 1, 1, 1], "strides": [2, 1]}
    cases = [
        ("Gelu", "x", {}),
        ("BiasGelu", "x shift", {}),
        ("FastGelu", "x", {}),
        ("FastGelu", "x shift", {}),
        ("QuickGelu", "x", {}),
        ("QuickGelu", "x", {"alpha": 1.0}),
        ("SimplifiedLayerNormalization", "x gain", {"epsilon": 0.1, "axis": -1}),
        ("SkipLayerNormalization", "x skip gain", {"epsilon": 0.1}),
        ("SkipLayerNormalization", "x one_skip gain shift bias", {}, "y--y"),
        ("SkipSimplifiedLayerNormalization", "x skip gain", {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", "x skip gain bias", {}, "y--y"),
        ("EmbedLayerNormalization", f"{embed} mask", {"epsilon": 0.1}, "yyy"),
        ("EmbedLayerNormalization", "ids - words places - gain shift mask segments", {}, "yy"),
        ("FusedConv", "image filters", {"activation": "Relu", **window}),
        ("FusedConv", "image filters four", {"activation": "Tanh", "dilations": [2, 2]}),
        ("FusedConv", "image filters", {"activation": "Clip", "activation_params": [-0.1, 0.2]}),
        ("FusedConv", "image filters", {"activation": "LeakyRelu", "activation_params": [0.3]}),
        ("FusedConv", "image filters four summed", {"activation": "Sigmoid"}),
        ("FusedMatMul", "x skip", {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", "x skip", {"transA": 1}),
        ("FusedMatMul", "x skip", {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", "words kinds", {"transB": 1, "activation": "Relu"}),
        ("GatherBlockQuantized", "bytes ids halves", {"block_size": 32}),
        ("GatherBlockQuantized", "bytes ids halves nibbles", {"block_size": 32}),
        ("GatherBlockQuantized", "bytes ids halves zeros", {"block_size": 16, "bits": 8}),
    ]
    arrays = {"x": 3 * reals(2, 3, 8), "skip": reals(2, 3, 8), "one_skip": reals(1, 3, 8)}
    arrays |= {"ids": np.int32([[4, 0, 2], [1, 1, 3]]), "segments": np.int32([[0, 0, 1]] * 2)}
    arrays |= {"mask": np.int32([[1, 1, 1], [1, 0, 0]]), "image": reals(1, 3, 6, 6)}
    arrays |= {"summed": reals(1, 4, 4, 4)}
    weights = {name: reals(8) for name in ("gain", "shift", "bias")}
    weights |= {"words": reals(5, 8), "places": reals(4, 8), "kinds": reals(2, 8)}
    weights |= {"filters": reals(4, 3, 3, 3), "four": reals(4), "halves": reals(5, 2)}
    for name, width in (("bytes", 32), ("nibbles", 1), ("zeros", 2)):
        weights[name] = RANDOM.integers(0, 256, (5, width), np.uint8)
    compare(tmp_path, cases, arrays, weights)


def test_attention_and_rotary_embedding(tmp_path):
    two = {"num_heads": 2}
    cases = [
        ("RotaryEmbedding", "q places cos sin", {}),
        ("RotaryEmbedding", "q first cos sin", {"interleaved": 1}),
        ("RotaryEmbedding", "heads places cos sin", {}),
        ("RotaryEmbedding", "q places short short", {"rotary_embedding_dim": 4, **two}),
        ("MultiHeadAttention", "q k v", {"scale": 0.7, **two}),
        ("MultiHeadAttention", "q k v biases flags", {"mask_filter_value": -2.0, **two}),
        ("MultiHeadAttention", "q k v - ends bias", two),
        ("MultiHeadAttention", "q heads heads", two),
        ("MultiHeadAttention", "q k v - - - past past", {"unidirectional": 1, **two}, "yyy"),
        ("Attention", "q project biases", {"scale": 0.7, **two}),
        ("Attention", "q project biases spans - bias", two),
        ("Attention", "q project biases pairs", {"qkv_hidden_sizes": [12, 12, 24], **two}),
        ("Attention", "q project biases - pasts", {"unidirectional": 1, **two}, "yy"),
    ]
    arrays = {name: reals(2, 3, 16) for name in "qkv"}
    arrays |= {"heads": reals(2, 2, 3, 8), "past": reals(2, 2, 4, 8), "pasts": reals(2, 2, 2, 4, 8)}
    arrays |= {"places": np.array([[4, 0, 2], [1, 2, 3]]), "first": np.array([2])}
    arrays |= {"flags": np.int32([[1, 1, 0], [0, 1, 1]]), "ends": np.int32([3, 2])}
    arrays |= {"spans": np.int32([3, 2, 1, 0]), "bias": reals(1, 2, 3, 3)}
    arrays |= {"pairs": np.int32([np.tri(3), np.tri(3).T])}
    weights = {"cos": reals(6, 4), "sin": reals(6, 4), "short": reals(6, 2)}
    compare(tmp_path, cases, arrays, weights | {"project": reals(16, 48), "biases": reals(48)})


def test_group_query_attention(tmp_path):
    heads, rest = {"num_heads": 4, "kv_num_heads": 2}, "keys values last total"
    cases = [
        (f"q k v {rest}", {"scale": 0.7}),
        (f"packed - - {rest} cos sin", {"do_rotary": 1}),
        (f"q k v {rest} cos sin", {"do_rotary": 1, "rotary_interleaved": 1}),
        (f"q k v {rest} short short", {"do_rotary": 1}),
        (f"q k v {rest} cos sin places", {"do_rotary": 1}),
        (f"q k v {rest}", {"local_window_size": 3}),
        (f"q k v {rest}", {"softcap": 0.5}),
        (f"q k v {rest}", {"smooth_softmax": 1}),
        (f"q k v {rest} - - - - sinks", {}),
    ]
    arrays = {"q": reals(1, 3, 128), "k": reals(1, 3, 64), "v": reals(1, 3, 64)}
    arrays |= {"packed": reals(1, 3, 256), "places": np.array([[6, 1, 4]])}
    arrays |= {"keys": reals(1, 2, 5, 32), "values": reals(1, 2, 5, 32)}
    arrays |= {"last": np.int32([7]), "total": np.array(8, np.int32)}
    weights = {"cos": reals(9, 16), "sin": reals(9, 16), "short": reals(9, 8), "sinks": reals(4)}
    cases = [("GroupQueryAttention", given, heads | more, "yyy") for given, more in cases]
    compare(tmp_path, cases, arrays, weights)
