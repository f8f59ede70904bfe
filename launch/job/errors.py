"""How a command tells its user of a problem."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from fp8dist.text import printable


class JobError(ValueError):
    """A problem that the user can fix. Its message is all that they see."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, keep="\n"))


def warn(message: str) -> None:
    """Tells the user of something that does not stop the job."""
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def cause(error: BaseException) -> str:
    """Why a file or a checkpoint could not be read or written, as a sentence."""
    if failures := getattr(error, "failures", None):  # a CheckpointException has each rank's
        error = next(iter(failures.values()))[0]
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    # torch.save reports a failed write as a position in its archive.
    if "unexpected pos" in text or "file write failed" in text:
        text = "a write failed; the disk may be full or over its quota"
    return f"{text.rstrip('.')}."


@contextmanager
def as_job_error(*kinds: type[Exception]) -> Iterator[None]:
    """For library calls whose errors already tell the user what to do."""
    try:
        yield
    except kinds as error:
        raise JobError(str(error)) from None


class Exit(IntEnum):
    """The exit codes of a worker that has said why it stops."""

    DONE = 0
    REFUSED = 2
    LOST_CONTACT = 3
    STOPPED = 143
    """As after SIGTERM. It is not 0, so that torchrun and schedulers know the job is unfinished."""
