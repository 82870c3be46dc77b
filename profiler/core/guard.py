"""Runs a command, and kills it with all that it started once our parent is gone.

Usage: guard.py FD COMMAND..., as the leader of a new session. FD is a pipe whose other end only
the parent holds, so it closes even after kill -9. Imports are few, to start quickly.
"""

import _thread
import os
import sys


def _kill_group_on_hangup(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, 9)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    child = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
    _thread.start_new_thread(_kill_group_on_hangup, (int(sys.argv[1]),))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)
