"""A sparse matrix times a dense one.

IREE has no sparse_tensor dialect, so the sparse matrix is two arrays, in ELL form: for each row,
the columns of its entries and their values, padded with zeros to the longest row.
"""

import numpy as np

import profiler

M, K, N = 1000, 1500, 2000
DENSITY = 0.02


def module_for(width: int) -> str:
    columns, values = f"tensor<{M}x{width}xi32>", f"tensor<{M}x{width}xf32>"
    dense, result = f"tensor<{K}x{N}xf32>", f"tensor<{M}x{N}xf32>"
    return f"""
    #entry = affine_map<(row, column, entry) -> (row, entry)>
    #result = affine_map<(row, column, entry) -> (row, column)>
    func.func @main(%columns: {columns}, %values: {values}, %dense: {dense}) -> {result} {{
      %zeros = arith.constant dense<0.0> : {result}
      %product = linalg.generic {{
          indexing_maps = [#entry, #entry, #result],
          iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%columns, %values : {columns}, {values}) outs(%zeros : {result}) {{
      ^bb0(%place: i32, %value: f32, %total: f32):
        %k = arith.index_cast %place : i32 to index
        %column = linalg.index 1 : index
        %factor = tensor.extract %dense[%k, %column] : {dense}
        %term = arith.mulf %value, %factor : f32
        %sum = arith.addf %total, %term : f32
        linalg.yield %sum : f32
      }} -> {result}
      return %product : {result}
    }}"""


def benchmark_sparse_times_dense() -> profiler.BenchmarkRunConfig:
    random = np.random.default_rng(0)
    sparse = random.standard_normal((M, K), np.float32) * (random.random((M, K)) < DENSITY)
    dense = random.standard_normal((K, N), np.float32)
    width = int(np.count_nonzero(sparse, axis=1).max())
    columns = np.argsort(sparse == 0, axis=1, kind="stable")[:, :width]
    return profiler.BenchmarkRunConfig(
        module_for(width),
        [columns.astype(np.int32), np.take_along_axis(sparse, columns, axis=1), dense],
        expected=sparse @ dense,
        flops=2 * np.count_nonzero(sparse) * N,
    )
