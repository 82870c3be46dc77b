"""Replacing all of an output folder's files at once, safely against a kill but not a power cut.

The folder itself stays, since it may be a mount point or hold the user's other files. The new
files are written to a subfolder, and renaming that to INCOMING commits them: `load` reads from
there for as long as it exists. Then the old files are deleted and the new ones linked in, so the
folder never shows files of two builds.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from .description import parse_description
from .errors import ProfilerError
from .files import describe_os_error, read_json
from .folder import CONFIGS_FILE, DESCRIPTION_FILE, INCOMING, WEIGHTS_FILE, build_files

_SCRATCH = ".unfinished"


def replace_files(folder: Path, contents: Mapping[str, Path | str]) -> None:
    """Write each text, and copy each path, under its name."""
    scratch = folder / _SCRATCH
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, lock)
            with suppress(OSError):  # NFS cannot lock a folder.
                fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            if (folder / INCOMING).is_dir():  # An earlier run was killed after it had committed.
                _publish(folder)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            for name, content in contents.items():
                if isinstance(content, Path):
                    shutil.copyfile(content, scratch / name)
                else:
                    (scratch / name).write_text(content, encoding="utf-8")
            scratch.rename(folder / INCOMING)
            _publish(folder)
    except OSError as error:
        raise ProfilerError(f"cannot write {describe_os_error(error, folder)}") from error


def _publish(folder: Path) -> None:
    incoming = folder / INCOMING
    # tuned.json must never be there without model.json, or the folder would seem an older one.
    last = [DESCRIPTION_FILE, CONFIGS_FILE]
    names = [*sorted(set(os.listdir(incoming)) - set(last)), *last]
    for name in [*_recorded_names(folder), *reversed(names)]:
        (folder / name).unlink(missing_ok=True)
    for name in names:
        try:
            os.link(incoming / name, folder / name)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(incoming / name, folder / name)
    incoming.rename(folder / _SCRATCH)


def _recorded_names(folder: Path) -> list[str]:
    """List the files of the folder's last build that the next one may not have."""
    try:
        description = parse_description(read_json(folder / DESCRIPTION_FILE))
    except ProfilerError:
        return []
    # model.json may have been edited, so nothing is deleted unless its name is one of ours.
    names = {name for build in description.builds for _, name in build.parameters} & {WEIGHTS_FILE}
    for build in description.other_builds:
        if re.fullmatch(r"[\w-]+", arch := build.target.arch or ""):
            names.update(build_files(arch))
    return sorted(names)
