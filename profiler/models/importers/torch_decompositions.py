"""Rewriting a torch program into ops that IREE lowers."""

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

aten = torch.ops.aten

# Core ATen keeps these, and IREE lowers them wrongly, slowly or not at all.
_ALSO_DECOMPOSED = [
    aten._log_softmax,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_group_norm,
]


def decomposed(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    return program.run_decompositions(table)
