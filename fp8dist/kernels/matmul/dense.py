"""The scaled matmul of two matrices."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import backend, copy, hardware
from fp8dist.kernels.grid import round_up
from fp8dist.kernels.hardware import Kind
from fp8dist.kernels.matmul import direct, emulation, native
from fp8dist.kernels.matmul.custom_ops import as_one_op
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.kernels.quantized import Quantized


def scaled_mm(
    a: Quantized,
    b: Quantized,
    out_dtype: torch.dtype,
    *,
    dims: tuple[int, int] = (1, 1),
    bias: Tensor | None = None,
    fast_accum: bool = False,
    emulate: bool = False,
) -> Tensor:
    """`a @ b.T + bias` for `a` of shape (M, K) and `b` of shape (N, K), in any strides.

    `dims` names the dim of each that is K, and so stands for a transpose where it is 0.
    The result is a new contiguous tensor, never a view. The bias is rounded to `out_dtype` first,
    as under autocast. The caller turns autocast off.
    """
    if bias is not None and bias.dtype != out_dtype:
        bias = bias.to(out_dtype)
    if not emulate and not compat.is_tracing():
        out = direct.scaled_mm(a, b, dims, out_dtype, bias, fast_accum)
        if out is not None:
            return out
    a, b = a if dims[0] == 1 else a.t(), b if dims[1] == 1 else b.t()
    (m, k), (n, k_of_b) = a.shape, b.shape
    if k != k_of_b:
        raise RuntimeError(
            f"Matrices of shapes {tuple(a.shape)} and {tuple(b.shape[::-1])} cannot be multiplied."
        )
    device = a.data.device
    if emulate or not is_accelerator(device) or m == 0 or n == 0 or k == 0:
        return emulation.scaled_mm(a, b, out_dtype, bias, in_bf16=False)
    return _on_an_accelerator(a, b, out_dtype, bias, fast_accum, not compat.is_exporting())


def _on_an_accelerator(
    a: Quantized,
    b: Quantized,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    has_triton: bool,
) -> Tensor:
    kind, device = native.kind_of(a, b), a.data.device
    case = kind, a.dtype, b.dtype, device, out_dtype
    way = choose(*case, fast_accum, has_triton)
    if way == "native" and kind == "nvfp4" and has_triton and compat.is_intercepted(a.data):
        return _nvfp4_op(a, b, out_dtype, bias)
    if kind is not None and way in ("native", "scaled after"):
        return native.scaled_mm(a, b, kind, out_dtype, bias, fast_accum and way == "native")
    if way == "Triton":
        if compat.is_tracing():  # here a compiler can fuse a transposing copy with the cast
            a, b = a._replace(data=a.data.contiguous()), b._replace(data=b.data.contiguous())
        return (_triton_op if compat.is_intercepted(a.data) else _by_triton)(a, b, out_dtype, bias)
    _warn_once(*case)
    in_bf16 = emulation.can_use_bf16(out_dtype, device)
    return emulation.scaled_mm(a, b, out_dtype, bias, in_bf16=in_bf16)


@compat.constant_result
def choose(
    kind: Kind | None,
    a: torch.dtype,
    b: torch.dtype,
    device: torch.device,
    out_dtype: torch.dtype,
    fast_accum: bool,
    has_triton: bool,
) -> Literal["native", "Triton", "scaled after", "emulated"]:
    """How `device` multiplies dtypes `a` and `b` with this kind of scales."""
    support = hardware.support(device)
    writes = kind != "mx" or out_dtype.itemsize == 2 or support.mx_writes_float32
    if writes and support.multiplies(kind, a, b) and not support.avoids(kind, fast_accum):
        return "native"
    # Triton takes MX scales too, but scaling a product for every 32 columns costs more than this.
    if kind not in ("blockwise", "rowwise") or not support.multiplies("tensorwise", a, b):
        return "emulated"
    if has_triton and out_dtype != torch.float64:
        return "Triton"
    # The tensorwise kernel stands in for the rowwise one, with a pass that scales its product.
    return "scaled after" if kind == "rowwise" else "emulated"


def _by_triton(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    """By the Triton kernel, if Triton works. It never takes the fast accumulation."""
    if not backend.uses_triton(a.data):
        return _on_an_accelerator(a, b, out_dtype, bias, fast_accum=False, has_triton=False)
    from fp8dist.kernels.matmul.launchers import multiply

    before = (a if a.scale.shape[1] != 1 else b).offset[1]
    # As far as a cast pads, so that its bytes need no copy.
    cols = round_up(before + a.shape[1], 128 if a.block[1] or b.block[1] else ALIGNMENT)
    a, b = _padded(a, before, cols), _padded(b, before, cols)
    bias = None if bias is None else bias.contiguous()
    return multiply(a, b, out_dtype, bias=bias)


def _padded(q: Quantized, before: int, cols: int) -> Quantized:
    """Row-major, with zeros at both ends of K, since a shard can start inside a block."""
    data = copy.dense(q.data, q.shape[0], cols, before)
    is_split = q.block[1] == 128 and q.scale.shape[1] * 128 >= cols
    return Quantized(data, q.scale, (q.block[0], 128 if is_split else None), (q.offset[0], 0))


def _in_nvfp4(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    return native.scaled_mm(a, b, "nvfp4", out_dtype, bias, fast_accum=False)


_triton_op = as_one_op("blockwise_mm", _by_triton)
# Written inline, backward's repacked weight could be made in forward, and outlive FSDP's gather.
_nvfp4_op = as_one_op("nvfp4_mm", _in_nvfp4)


@compat.constant_result
def is_accelerator(device: torch.device) -> bool:
    return bool(hardware.support(device).kinds) or device.type != "cpu"


def cost_of_emulation(device: torch.device, out_dtype: torch.dtype = torch.bfloat16) -> str:
    """How a matmul without a native kernel runs on `device`, to follow the word "It"."""
    if emulation.can_use_bf16(out_dtype, device):
        return (
            "runs on the bfloat16 tensor cores, and will not be faster than 16-bit training: it "
            "takes a bfloat16 matmul's time, plus the time to cast and decode its operands"
        )
    if not is_accelerator(device):
        return "runs in float32, and will not be faster than training without float8"
    return (
        "runs in float32 without tensor cores, or in float64 if TF32 is allowed, and will not be "
        "faster than 16-bit training: expect a matmul to take many times as long"
    )


@compat.constant_result  # so that it warns while compiling, without a graph break
def _warn_once(
    kind: Kind | None, a: torch.dtype, b: torch.dtype, device: torch.device, out_dtype: torch.dtype
) -> bool:
    if is_first := backend.is_first_warning(device, "emulated"):
        warnings.warn(
            f"{device} has no native matmul for {a} × {b} into {out_dtype} with {kind or 'these'} "
            f"scales. It {cost_of_emulation(device, out_dtype)}. `fp8dist doctor` lists the "
            "recipes that are native here.",
            stacklevel=3,
        )
    return is_first
