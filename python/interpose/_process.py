"""What the worker can do about its own threads and child processes."""

from __future__ import annotations

import contextlib
import os
import sys
import time


class Cancelled(BaseException):
    """Raised in a handler whose answer is no longer wanted."""


def interrupt(thread: int) -> None:
    """Raise Cancelled in a thread as soon as it runs Python code, which ends a busy loop."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Cancelled))


def has_child_from(first: float, last: float) -> bool:
    """Whether a process that was started between these monotonic times still runs. True where that cannot be told."""
    if sys.platform != "linux":
        return True
    tick = 1 / os.sysconf("SC_CLK_TCK")
    to_monotonic = time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME)
    me, my_session = os.getpid(), os.getsid(0)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                fields = stat.read().rpartition(b")")[2].split()  # those after the name, which may hold anything
            state, parent, session, started = fields[0], int(fields[1]), int(fields[3]), int(fields[19])
        except (OSError, IndexError):
            continue  # it has just ended
        # An orphan is known by its session, which the worker has to itself.
        ours = parent == me or session == my_session
        if ours and state != b"Z" and int(pid) != me and first - tick <= started * tick + to_monotonic <= last:
            return True
    return False
