"""What the runtime's tests share."""

import subprocess
import sys

import numpy as np

ROWS, COLUMNS = 1 << 16, 64
WEIGHTS = (np.arange(COLUMNS * COLUMNS).reshape(COLUMNS, COLUMNS) % 7 - 3).astype(np.float32)
MODULE = """
util.global private @weights = #flow.parameter.named<"model"::"weights"> : tensor<64x64xf32>
func.func @main(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {
  %weights = util.global.load @weights : tensor<64x64xf32>
  %origin = arith.constant 0 : index
  %rows = tensor.dim %x, %origin : tensor<?x64xf32>
  %empty = tensor.empty(%rows) : tensor<?x64xf32>
  %zero = arith.constant 0.0 : f32
  %out = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x64xf32>) -> tensor<?x64xf32>
  %y = linalg.matmul ins(%x, %weights : tensor<?x64xf32>, tensor<64x64xf32>)
      outs(%out : tensor<?x64xf32>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}
func.func @aliases(%x: tensor<?xi32>) -> (tensor<?xi32>, tensor<?xi32>, tensor<?xi32>) {
  %twice = arith.addi %x, %x : tensor<?xi32>
  return %x, %twice, %twice : tensor<?xi32>, tensor<?xi32>, tensor<?xi32>
}
func.func @patched(%x: tensor<16xi64>, %patch: tensor<2xi64>) -> tensor<16xi64> {
  %y = tensor.insert_slice %patch into %x[0] [2] [1] : tensor<2xi64> into tensor<16xi64>
  return %y : tensor<16xi64>
}"""
COUNTER = """
util.global private mutable @total = dense<0> : tensor<16xi32>
func.func @run(%x: tensor<16xi32>) -> tensor<16xi32> {
  %old = util.global.load @total : tensor<16xi32>
  %new = arith.addi %old, %x : tensor<16xi32>
  util.global.store %new, @total : tensor<16xi32>
  return %new : tensor<16xi32>
}"""


def rows(count, seed=0):
    """Whole numbers, so that products are exact."""
    return np.random.default_rng(seed).integers(-9, 9, (count, COLUMNS)).astype(np.float32)


def aligned(array):
    space = np.zeros(array.nbytes + 64, np.uint8)
    copy = space[-space.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_new_process(script, *arguments, launcher=(), environment=None):
    """Run a script that has these helpers, `load` and `folder`. It must end, and say nothing."""
    start = (
        f"import os, signal, sys; sys.path[:] = {sys.path!r}; signal.alarm(200)\n"
        "from runtime_support import *\n"
        "from profiler.runtime import ProfilerError, load\n"
        "folder = sys.argv[1]\n"
    )
    command = [*launcher, sys.executable, "-c", start + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, "" if launcher else done.stderr) == (0, ""), done.stderr
    return done.stdout


FORKING = """
import threading
threads = int(sys.argv[2])
model, x = load(folder, threads=threads), rows(40)
earlier, stop = [model(x), model(x)], threading.Event()
def keep_busy():
    while not stop.is_set():
        model(x)
busy = threading.Thread(target=keep_busy)
busy.start()
for _ in range(3):
    if not os.fork():
        signal.alarm(100)
        earlier.pop()
        assert (model(x + 1) == (x + 1) @ WEIGHTS).all() and (earlier[0] == x @ WEIGHTS).all()
        del model
        sys.exit()
    assert os.wait()[1] == 0
stop.set()
busy.join()
assert (model(x) == x @ WEIGHTS).all()
"""
