"""Words for a failed collective or a killed worker, with the cause that the back end gave."""

import re
import shutil

import torch.distributed as dist

_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 1 << 30
_RESUME = "Run the same command again to resume from the last checkpoint."


def explain_collective(error: RuntimeError) -> str | None:
    """What went wrong, as a sentence about a rank. `None` if `error` is not a collective's."""
    text = str(error).partition("Exception raised from")[0]  # a C++ stack follows
    if re.search(r"NCCL error|NCCL communicator|\bnccl[A-Z]\w+(Error|Usage|Argument)", text):
        return _explain_nccl(" ".join(text.split()))
    # gloo raises a bare RuntimeError.
    from_gloo = re.search("gloo/transport|connectFullMesh|pair closure", text)
    if isinstance(error, dist.DistError) or from_gloo:
        return _lost_contact(
            text.partition("\n")[0].rpartition("] ")[2].partition(". This is typ")[0]
        )
    return None


def explain_signal(name: str) -> str:
    """What a worker's death by this signal means, as a sentence about a rank."""
    hint = ""
    if name == "SIGBUS" and _is_shared_memory_low():
        hint = f"{_shared_memory_advice()} "
    elif name == "SIGABRT":  # as NCCL's watchdog ends a worker
        hint = "Its own message above has the cause. "
    return f"was killed by {name}. {hint}{_RESUME}"


def _explain_nccl(cause: str) -> str:
    if "ncclRemoteError" in cause:
        return _lost_contact(cause)
    names_it = re.search(f"{_SHARED_MEMORY}|shared memory", cause)
    # NCCL does not always say which system call failed.
    if (names_it or "ncclSystemError" in cause) and _is_shared_memory_low():
        advice = _shared_memory_advice()
    else:
        advice = "With NCCL_DEBUG=INFO, NCCL says more."
    return f"got an error from NCCL: {cause.rstrip('.')}. {advice} {_RESUME}"


def _lost_contact(cause: str) -> str:
    return (
        f"lost contact with another rank ({cause}). A worker died, or a node vanished or was "
        f"silent for longer than parallel.timeout. {_RESUME}"
    )


def _is_shared_memory_low() -> bool:
    try:
        return shutil.disk_usage(_SHARED_MEMORY).free < _ENOUGH_SHARED_MEMORY
    except OSError:
        return False


def _shared_memory_advice() -> str:
    usage = shutil.disk_usage(_SHARED_MEMORY)
    return (
        f"{_SHARED_MEMORY}, which NCCL uses between the GPUs of a node, is small: "
        f"{usage.free >> 20} of its {usage.total >> 20} MiB are free. Give a container more with "
        "--shm-size=16g or --ipc=host, or set NCCL_SHM_DISABLE=1, which can be slower."
    )
