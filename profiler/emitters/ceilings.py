"""Kernels that do only arithmetic, or only read memory, to find a machine's limits."""

from ..core.target import Target
from .activations import number
from .builder import Function, Index, Tensor
from .executable import buffer_of, dispatch_loops
from .loops import Values
from .vectors import Buffer, Vectors

# Enough independent sums to hide the latency of two FMA units.
_SUMS = 12
_CPU_STEPS, _GPU_STEPS = 500_000, 64
_GPU_PEAK_ELEMENTS = 1 << 20


def peak_kernel(target: Target) -> tuple[str, int, int]:
    """Return MLIR whose `main` takes one array of f32, that array's length, and a call's FLOPs."""
    if target.backend != "cpu":
        lines = ["%s0_0 = arith.addf %x, %x : f32"]
        lines += [f"%s0_{i} = arith.addf %s0_{i - 1}, %x : f32" for i in range(1, _SUMS)]
        for step in range(_GPU_STEPS):
            lines += [
                f"%s{step + 1}_{i} = math.fma %s{step}_{i}, %x, %s{step}_{(i + 1) % _SUMS} : f32"
                for i in range(_SUMS)
            ]
        lines.append(f"%t0 = arith.addf %x, %s{_GPU_STEPS}_0 : f32")
        lines += [
            f"%t{i} = arith.addf %t{i - 1}, %s{_GPU_STEPS}_{i} : f32" for i in range(1, _SUMS)
        ]
        flops = 2 * _SUMS * (_GPU_STEPS + 1) * _GPU_PEAK_ELEMENTS
        return _mapped(_GPU_PEAK_ELEMENTS, lines, f"%t{_SUMS - 1}"), _GPU_PEAK_ELEMENTS, flops
    lanes = target.vector_bytes // 4
    mlir = _summing(target, lanes, _CPU_STEPS, stride=0)
    return mlir, lanes, 2 * lanes * _SUMS * _CPU_STEPS * target.threads


def bandwidth_kernel(target: Target, least_bytes: int) -> tuple[str, int, int]:
    """Return MLIR whose `main` takes one array of f32, that array's length, and the bytes moved."""
    if target.backend != "cpu":
        length = least_bytes // 4096 * 1024
        return _mapped(length, ["%y = arith.addf %x, %x : f32"], "%y"), length, 8 * length
    stride = _SUMS * target.vector_bytes // 4
    steps = least_bytes // (4 * stride * target.threads) + 1
    length = steps * stride * target.threads
    return _summing(target, length, steps, stride), length, 4 * length


def _summing(target: Target, length: int, steps: int, stride: int) -> str:
    function, code = Function("main"), Vectors("f32", target.vector_bytes)
    given = Tensor(function.fresh("given"), (length,), "f32")
    source, lanes = buffer_of("%source", given), code.lanes
    result = Buffer("%result", target.threads * _SUMS * lanes, "f32")
    (thread,) = code.workgroup_coordinates([target.threads])
    first = code.load(source)

    def step(count: Index, sums: Values) -> Values:
        start = (thread * steps + count) * stride
        terms = [code.load(source + start + i * lanes) if stride else first for i in range(_SUMS)]
        return [
            code.multiply_add(term, first, total) for term, total in zip(terms, sums, strict=True)
        ]

    sums = code.carry(
        "step", (0, steps, 1), [number(code, i) for i in range(_SUMS)], code.register, step
    )
    for index, total in enumerate(sums):
        code.store(total, result + (thread * _SUMS + index) * lanes)
    (made,) = dispatch_loops(
        function, code, {source: given}, {result: [result.size]}, target.threads, (1, lanes, 1)
    )
    return "\n".join([function.definition("main", [given], [made]), *function.executables])


def _mapped(length: int, lines: list[str], last: str) -> str:
    kind, body = f"tensor<{length}xf32>", "\n    ".join(lines)
    return f"""func.func @main(%given: {kind}) -> {kind} {{
  %empty = tensor.empty() : {kind}
  %result = linalg.map ins(%given : {kind}) outs(%empty : {kind}) (%x: f32, %unused: f32) {{
    {body}
    linalg.yield {last} : f32
  }}
  return %result : {kind}
}}"""
