"""What verifying and timing need of a device, beyond loading and calling a module."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import iree.runtime as rt
import numpy as np

from ..core.arrays import Array
from ..core.program import HOLD_DRAWS, PREPARE, PREPARED
from ..core.target import Runtime
from ..runtime.device import (
    BufferList,
    Context,
    Device,
    Driver,
    Launch,
    MappedModule,
    to_buffer_list,
    views_of,
)
from ..runtime.folder import ModuleFiles
from .kernel import Kernel

# A NaN in every float type, and far from any small integer.
_POISON = np.array([0x7FFF7FFF], np.uint32)


class KernelDevice(Device):
    """A device that keeps every module it loads, and can pack a kernel's constant weights."""

    def __init__(self, runtime: Runtime) -> None:
        self._contexts: dict[ModuleFiles, Context] = {}  # First, so that they are freed first.
        super().__init__(Driver(runtime.options))

    def module(self, kernel: Kernel) -> Context:
        files = ModuleFiles(kernel.module, kernel.parameters)
        if files not in self._contexts:
            self._contexts[files] = self.load(MappedModule(files))
            with suppress(LookupError):
                self._contexts[files].function(HOLD_DRAWS)(to_buffer_list([]))
        return self._contexts[files]

    def function(self, kernel: Kernel, suffix: str = "") -> Launch:
        return self.module(kernel).function(kernel.function + suffix)

    def packed(self, kernel: Kernel, operands: BufferList, constants: Sequence[int]) -> list[Any]:
        """Run the kernel's packing function on the constant operands."""
        views = views_of(operands)[constants[0] : constants[-1] + 1]
        return views_of(self.function(kernel, PREPARE)(to_buffer_list(views)))

    def caller(
        self, kernel: Kernel, constants: Sequence[int] = ()
    ) -> Callable[[list[Array]], list[Array]]:
        """Return a function on arrays. Constant operands are packed again only if they change."""
        if not constants:
            launch = self.function(kernel)
            return lambda arrays: self.download(launch(self.upload(arrays)))
        prepare, launch = (self.function(kernel, part) for part in (PREPARE, PREPARED))
        start, stop = constants[0], constants[-1] + 1
        kept: list[Array] = []
        ready: list[Any] = []

        def call(arrays: list[Array]) -> list[Array]:
            given = arrays[start:stop]
            if not kept or not all(map(_is_same, given, kept)):
                kept[:] = [
                    a if a.base is None and not a.flags.writeable else a.copy() for a in given
                ]
                ready[:] = views_of(prepare(self.upload(given)))
            before, after = (
                views_of(self.upload(part)) for part in (arrays[:start], arrays[stop:])
            )
            return self.download(launch(to_buffer_list([*before, *ready, *after])))

        return call

    def poison(self, values: BufferList) -> None:
        """Overwrite results, or a kernel that writes nothing could reuse their buffers and pass."""
        for view in views_of(values):
            commands = rt.HalCommandBuffer(self._device)
            if length := view.byte_length // 4 * 4:
                commands.fill(view.get_buffer(), _POISON, 0, length)
            commands.end()
            self._wait_for(self._device.queue_execute, commands)

    def forget(self) -> None:
        """Free the modules and cached buffers."""
        self._contexts.clear()
        self._loaded.clear()
        self.allocator.trim()


def _is_same(given: Array, kept: Array) -> bool:
    """A read-only array is kept without a copy, so it needs no comparing."""
    bits = f"u{given.itemsize}"
    return given is kept or np.array_equal(given.view(bits), kept.view(bits))


def with_packed(
    operands: BufferList, packed: Sequence[Any], constants: Sequence[int]
) -> BufferList:
    views = views_of(operands)
    return to_buffer_list([*views[: constants[0]], *packed, *views[constants[-1] + 1 :]])
