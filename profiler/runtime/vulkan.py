"""Finding a Vulkan device."""

from .errors import ProfilerError


def vulkan_device_name(index: int) -> str:
    import iree.runtime  # Planning imports this module, and must not wait for IREE.

    try:
        devices = iree.runtime.get_driver("vulkan").query_available_devices()
    except (RuntimeError, ValueError):
        devices = []
    if index >= len(devices):
        raise ProfilerError(
            f"there is no Vulkan device {index}; {len(devices)} were found. Install a driver "
            "(Mesa's lavapipe needs no GPU), or use --device=cpu."
        )
    return str(devices[index]["name"])
