"""A compiled module whose functions are called on arrays, in this process."""

from .description import ModuleFiles
from .device import Context, Device
from .elements import Array
from .errors import ProfilerError, summary_of
from .options import DeviceOptions, without_preempting


class Module:
    """The functions of one module share its state and its weights."""

    def __init__(self, files: ModuleFiles, options: DeviceOptions) -> None:
        self._files, self._options = files, options
        self._device = Device(options)
        self._context: Context | None = None

    def call(self, function: str, arrays: list[Array]) -> list[Array]:
        try:
            self._context = self._context or self._device.load(self._files)
            with without_preempting(self._options.driver):
                results = self._context.function(function)(self._device.upload(arrays))
                return self._device.download(results)
        except (RuntimeError, ValueError) as error:
            raise ProfilerError(summary_of(error)) from None
