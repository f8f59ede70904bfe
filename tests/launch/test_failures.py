"""What a user reads when a collective fails. The errors have the form that PyTorch gives them."""

import shutil
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from fp8dist.launch.distributed.failures import explain_collective, explain_signal

SMALL, LARGE = 64 << 20, 64 << 30


def nccl(kind, last):
    return dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.28.9\n"
        f"{kind}: It failed.\nLast error:\n{last}\nException raised from create at frame #0"
    )


@pytest.fixture
def shared_memory(monkeypatch):
    def resize(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size, total=size))

    return resize


@pytest.mark.parametrize(
    ("kind", "last", "size", "said"),
    [
        ("ncclInvalidUsage", "Duplicate GPU detected", SMALL, "NCCL_DEBUG=INFO"),
        ("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'", LARGE, "NCCL_DEBUG=INFO"),
        ("ncclSystemError", "socket: Connection refused", LARGE, "NCCL_DEBUG=INFO"),
        ("ncclSystemError", "Error while creating /dev/shm/nccl-a", SMALL, "64 of its 64 MiB"),
        ("ncclSystemError", "", SMALL, "--shm-size"),
        ("ncclRemoteError", "Connection closed by remote peer", SMALL, "A worker died"),
    ],
)
def test_an_nccl_error_keeps_its_cause(shared_memory, kind, last, size, said):
    shared_memory(size)
    message = explain_collective(nccl(kind, last))
    assert all(part in message for part in (kind, last, said))
    assert ("A worker died" in message) == (kind == "ncclRemoteError")
    assert "frame #0" not in message


def test_other_errors_keep_their_traceback():
    assert explain_collective(RuntimeError("CUDA out of memory")) is None


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_bus_error_points_to_shared_memory_only_if_that_is_small(shared_memory, size):
    shared_memory(size)
    assert ("/dev/shm" in explain_signal("SIGBUS")) == (size == SMALL)
