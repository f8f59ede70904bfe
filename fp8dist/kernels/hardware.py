"""What each device can do in float8 and in four bits."""

import functools
from typing import Literal, NamedTuple

import torch

Kind = Literal["tensorwise", "rowwise", "blockwise", "mx", "nvfp4"]
"""The arrangements of scales that PyTorch's scaled matmul takes."""
GroupedKind = Literal["bf16", "rowwise", "mx", "nvfp4"]
"""The operands that PyTorch's grouped matmuls take in one kernel."""
Flaw = Literal["rowwise spills", "rowwise hangs", "grouped spills"]
"""What is wrong with one of PyTorch's matmuls. docs/kernels.md has the machine code's figures.

Without fast accumulation a kernel holds its sums twice, and a large tile then spills registers at
every step. The one that hangs clears its workspace on the default stream, whichever it runs on.
"""

OCP_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
DTYPES = OCP_DTYPES + FNUZ_DTYPES
E4M3_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class Support(NamedTuple):
    """The float8 dtypes that a device computes in, and what its matmuls take."""

    dtypes: tuple[torch.dtype, ...] = ()
    kinds: tuple[Kind, ...] = ()
    rowwise_outputs: tuple[torch.dtype, ...] = ()
    """What the rowwise matmul can write."""
    swizzles_mx: bool = False
    """Whether the MX matmul reads its scales in tiles, as NVIDIA's does, or row by row."""
    mx_writes_float32: bool = False
    bf16_outputs: tuple[torch.dtype, ...] = ()
    """What a matmul of bfloat16 operands can write, if the device has tensor cores for them."""
    grouped_kinds: tuple[GroupedKind, ...] = ()
    sums_in_float32: bool = False
    """Whether float8 tensor cores add with float32's precision. sm_89 and sm_90 keep 13 bits."""
    flaws: tuple[Flaw, ...] = ()
    has_tma: bool = False
    """Whether Triton can use the Tensor Memory Accelerator, which loads whole tiles."""
    triton_takes_nvfp4: bool = False
    """Whether `tl.dot_scaled` builds four-bit instructions."""
    shares_outer_scale: bool = False
    """Whether all of PyTorch's NVFP4 matmuls in a process read their outer scale from one place."""

    def multiplies(self, kind: Kind | None, a: torch.dtype, b: torch.dtype) -> bool:
        """Whether there is a native matmul for this kind of scales and these dtypes."""
        if kind == "nvfp4":
            return kind in self.kinds
        return (
            kind in self.kinds
            and a in self.dtypes
            and b in self.dtypes
            and (a in OCP_DTYPES) == (b in OCP_DTYPES)
            and (a in E4M3_DTYPES or b in E4M3_DTYPES)
        )

    def avoids(self, kind: Kind | None, fast_accum: bool) -> bool:
        """Whether the native matmul has a flaw.

        No size or stream enters into it, so that a graph makes eager mode's choice with no guard.
        """
        return kind == "rowwise" and (
            "rowwise hangs" in self.flaws or (not fast_accum and "rowwise spills" in self.flaws)
        )


_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
# Stands for every GPU at once, so that PyTorch checks the operands of each kind.
_ANY_GPU = Support(
    DTYPES,
    ("tensorwise", "rowwise", "blockwise", "mx", "nvfp4"),
    rowwise_outputs=(_BF16, _FP16),
    swizzles_mx=True,
    mx_writes_float32=True,
    bf16_outputs=(_BF16, _FP32),
    grouped_kinds=("bf16", "rowwise", "mx", "nvfp4"),
)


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


@functools.cache
def processors(device: torch.device) -> int:
    """The number of SMs. Any device but a GPU stands for a very small one."""
    if device.type != "cuda":
        return 2
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def nvidia_support(
    capability: tuple[int, int], cuda: tuple[int, ...], pytorch: tuple[int, ...] | None = None
) -> Support:
    if capability < (8, 9):
        return Support(bf16_outputs=(_BF16, _FP32) if capability >= (8, 0) else ())
    kinds: tuple[Kind, ...] = ("tensorwise", "rowwise")
    if capability[0] == 9 and cuda >= (12, 9):
        kinds += ("blockwise",)
    if capability[0] >= 10 and cuda >= (12, 8):
        kinds += ("mx", "nvfp4")
    grouped: tuple[GroupedKind, ...] = ()
    flaws: tuple[Flaw, ...] = ()
    pytorch = pytorch or _version(torch.__version__)
    is_old = pytorch < (2, 12)
    if capability == (8, 9):
        flaws = ("rowwise hangs",) if is_old else ("rowwise spills",)
    elif capability[0] == 9:
        grouped, flaws = ("bf16", "rowwise"), ("grouped spills",)
    elif capability[0] == 10:
        grouped = ("bf16", "mx", "nvfp4") if capability == (10, 0) and _has_mslk() else ("bf16",)
    return Support(
        OCP_DTYPES,
        kinds,
        rowwise_outputs=(_BF16, _FP16),
        swizzles_mx="mx" in kinds,
        mx_writes_float32="mx" in kinds,
        bf16_outputs=(_BF16, _FP32),
        grouped_kinds=grouped,
        sums_in_float32=capability[0] >= 10,
        flaws=flaws,
        # For sm_120, the Triton of torch 2.11 makes each TMA load a call, and spills around it.
        has_tma=capability[0] >= 9 and not (capability[0] == 12 and is_old),
        triton_takes_nvfp4=capability[0] == 10 or capability == (12, 0),
        shares_outer_scale="nvfp4" in kinds and pytorch < (2, 14),
    )


def amd_support(architecture: str, rocm: tuple[int, ...]) -> Support:
    # Some builds of PyTorch for ROCm refuse a float32 product of bfloat16 operands.
    plain = Support(bf16_outputs=(_BF16,) if architecture.startswith(_AMD_WITH_BF16) else ())
    float8 = plain._replace(
        kinds=("tensorwise", "rowwise"), rowwise_outputs=(_BF16,), sums_in_float32=True
    )
    if architecture == "gfx942":
        return float8._replace(
            dtypes=FNUZ_DTYPES, grouped_kinds=("rowwise",) if _has_mslk() else ()
        )
    if architecture == "gfx950" and rocm >= (6, 5):
        # From ROCm 7.14 on, PyTorch reads MX scales in another order, and checks only their count.
        kinds = (*float8.kinds, "mx") if (7, 0) <= rocm < (7, 14) else float8.kinds
        return float8._replace(dtypes=OCP_DTYPES, kinds=kinds)
    return plain


def _has_mslk() -> bool:
    """Whether PyTorch was built with the library that holds some of its grouped matmuls."""
    return "USE_MSLK" in torch.__config__.show()


def _version(text: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in (text or "0").split(".")[:2])
