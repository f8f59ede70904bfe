"""How the processes of `gpu_check` share a card: many build at once, but one times alone."""

import contextlib
import faulthandler
import fcntl
import os
import sys

LOCK_VARIABLE = "FP8DIST_GPU_CHECK_LOCK"
TURN_SECONDS = 180


def building():
    """A turn beside other builds."""
    return _turn(fcntl.LOCK_SH)


def timing():
    """A turn with the card and the host to itself."""
    return _turn(fcntl.LOCK_EX)


@contextlib.contextmanager
def _turn(kind):
    if LOCK_VARIABLE not in os.environ:  # a benchmark that runs by itself
        yield
        return
    with open(os.environ[LOCK_VARIABLE], "a") as lock:
        fcntl.flock(lock, kind)
        # A process that hangs would keep all the others waiting. This one says where, and exits.
        faulthandler.dump_traceback_later(TURN_SECONDS, exit=True, file=sys.__stderr__)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked compile worker may hold the file open
