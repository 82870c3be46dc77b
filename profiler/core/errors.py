"""Errors that the user can cure. Those that the runtime needs too are defined there."""

import errno
import os
from importlib.util import find_spec

from ..runtime.errors import ProfilerError as ProfilerError
from ..runtime.errors import error_context as error_context
from ..runtime.errors import quoted as quoted
from ..runtime.errors import summary_of as summary_of
from ..runtime.errors import unknown as unknown


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ProfilerError(
                f"this needs {module}. Install the [{extra}] extra, or run: pip install {module}"
            )


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def is_shortage(message: str) -> bool:
    """Tell whether a message says that the machine ran out of disk or memory."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EAGAIN)
    words = (*map(os.strerror, codes), "MemoryError", "bad_alloc", "out of memory")
    return any(word.lower() in message.lower() for word in words)
