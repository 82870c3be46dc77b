"""An ONNX model in ONNX Runtime as users deploy it, with all its graph optimisations."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ....core.arrays import Array
from .files import load


def timed_call(
    path: Path, threads: int, arrays: Sequence[Array], outputs: Sequence[int]
) -> Callable[[], object]:
    session = _session(path, threads)
    names = [each.name for each in session.get_inputs()]
    wanted = [session.get_outputs()[place].name for place in outputs]
    return partial(session.run, wanted or None, dict(zip(names, arrays, strict=True)))


@lru_cache(1)
def _session(path: Path, threads: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    # Its threads would otherwise go on spinning into our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    start = partial(onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])
    try:
        return start(path, options)
    except Exception:  # It refuses external data behind links, with no error type for that.
        return start(ir.to_proto(load(path)[0]).SerializeToString(), options)
