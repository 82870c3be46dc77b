"""Fourier transforms, as products with a constant matrix."""

import numpy as np
from onnx_ir import Value

from ..writer import INT64, UnsupportedError, Writer, array_of, list_of, rank_of, rule, size_of

_LONGEST = 8192


def _transformed(w: Writer, x: Value, length: int, inverse: int, onesided: int) -> Value:
    """Transform the last axis but one, cut or padded with zeros to `length`. The last axis holds
    the real parts, and maybe the imaginary ones."""
    if length > _LONGEST:
        raise UnsupportedError(f"it transforms more than {_LONGEST} samples at once")
    count, parts = size_of(x, -2), size_of(x, -1)
    units = np.kron(np.eye(count), np.array([[1], [1j]])[:parts])
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        rows = (np.fft.ifft if inverse else np.fft.fft)(units, length)
        matrix = np.stack([rows.real, rows.imag], -1)[:, : length // 2 + 1 if onesided else length]
    leading = [0] * (rank_of(x) - 2)
    flat = w.reshape(x, *leading, count * parts)
    product = w.MatMul(flat, w.constant(matrix.reshape(count * parts, -1), x.dtype))
    return w.reshape(product, *leading, *matrix.shape[1:])


@rule("DFT")
def dft(
    w: Writer,
    x: Value,
    length: Value | None = None,
    given_axis: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if w.opset >= 20:
        axis = list_of(given_axis, "axis")[0] if given_axis else -2
    size = 2 * (size_of(x, axis) - 1) if inverse and onesided else size_of(x, axis)
    size = list_of(length, "dft_length")[0] if length else size
    return w.moved(_transformed(w, w.moved(x, axis, -2), size, inverse, onesided), -2, axis)


@rule("STFT")
def stft(
    w: Writer,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = w.Unsqueeze(signal, [2]) if rank_of(signal) == 2 else signal
    step = w.cast(step, INT64)
    size = (
        size_of(window, 0)
        if window
        else list_of(length, "frame_length")[0]
        if length
        else size_of(signal, 1)
    )
    count = (w.size(signal, 1) - size) / step + 1
    if array_of(step) is None and w.declared_shape:
        count = w.constant(w.declared_shape[1])
    starts = w.along(w.count_to(count) * step, 0, 2)
    frames = w.Gather(signal, starts + np.arange(size), axis=1)
    return _transformed(w, frames * w.along(window, 0, 2) if window else frames, size, 0, onesided)
