"""What each device can do in float8."""

import functools
from typing import Literal, NamedTuple

import torch

Kind = Literal["tensorwise", "rowwise", "blockwise", "mx"]
"""The arrangements of scales that PyTorch's scaled matmul takes."""

OCP_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
DTYPES = OCP_DTYPES + FNUZ_DTYPES
E4M3_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class Support(NamedTuple):
    """The float8 dtypes that a device computes in, and its native matmuls."""

    dtypes: tuple[torch.dtype, ...] = ()
    kinds: tuple[Kind, ...] = ()


# Stands for every GPU at once, so that PyTorch checks the operands of each kind.
_ANY_GPU = Support(DTYPES, ("tensorwise", "rowwise", "blockwise", "mx"))


@functools.cache
def support(device: torch.device) -> Support:
    """What `device` has in hardware. A CPU has nothing: its scaled matmul is itself emulated."""
    if device.type == "meta":
        return _ANY_GPU
    if device.type != "cuda":
        return Support()
    if not torch.cuda.is_available():  # a fake tensor, in a dry run
        return _ANY_GPU
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return amd_support(properties.gcnArchName.partition(":")[0], _version(torch.version.hip))
    return nvidia_support((properties.major, properties.minor), _version(torch.version.cuda))


def nvidia_support(capability: tuple[int, int], cuda: tuple[int, ...]) -> Support:
    if capability < (8, 9):
        return Support()
    kinds: tuple[Kind, ...] = ("tensorwise", "rowwise")
    if capability[0] == 9 and cuda >= (12, 9):
        kinds += ("blockwise",)
    if capability[0] >= 10 and cuda >= (12, 8):
        kinds += ("mx",)
    return Support(OCP_DTYPES, kinds)


def amd_support(architecture: str, rocm: tuple[int, ...]) -> Support:
    if architecture == "gfx942":
        return Support(FNUZ_DTYPES, ("tensorwise", "rowwise"))
    if architecture == "gfx950" and rocm >= (6, 5):
        return Support(OCP_DTYPES, ("tensorwise", "rowwise"))
    return Support()


def _version(text: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in (text or "0").split(".")[:2])
