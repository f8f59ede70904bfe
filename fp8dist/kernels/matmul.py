"""The scaled matmul: PyTorch's native kernel where there is one, else an exact emulation."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware, native, reference
from fp8dist.kernels.hardware import E4M3_DTYPES, OCP_DTYPES, Kind
from fp8dist.kernels.quantized import Quantized


def scaled_mm(
    a: Quantized,
    b: Quantized,
    out_dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    emulate: bool = False,
) -> Tensor:
    """`a @ b.T + bias` for `a` of shape (M, K) and `b` of shape (N, K), in any strides.

    The result is a new contiguous tensor, never a view. The bias is rounded to `out_dtype` first,
    as under autocast. The caller turns autocast off.
    """
    if a.data.shape[1] != b.data.shape[1]:
        raise RuntimeError(
            f"Matrices of shapes {tuple(a.data.shape)} and {tuple(b.data.shape[::-1])} "
            "cannot be multiplied."
        )
    if bias is not None and bias.dtype != out_dtype:
        bias = bias.to(out_dtype)
    empty = a.data.numel() == 0 or b.data.numel() == 0
    if not (emulate or empty) and _is_accelerator(a.data.device):
        kind = native.kind_of(a, b)
        if kind is not None and is_native(kind, a.data.dtype, b.data.dtype, a.data.device):
            return native.scaled_mm(a, b, kind, out_dtype, bias, fast_accum)
        _warn_if_gpu(kind, a.data.dtype, b.data.dtype, a.data.device)
    if compat.is_tracing() and not compat.is_exporting():
        out: Tensor = _emulated_mm(*_flatten(a), *_flatten(b), out_dtype, bias)
        return out
    return _emulate(a, b, out_dtype, bias)


@compat.constant_result
def _is_accelerator(device: torch.device) -> bool:
    return bool(hardware.support(device).kinds) or device.type != "cpu"


@compat.constant_result
def is_native(kind: Kind | None, a: torch.dtype, b: torch.dtype, device: torch.device) -> bool:
    """Whether `device` has a matmul for this kind of scales and these dtypes."""
    dtypes, kinds = hardware.support(device)
    return (
        kind in kinds
        and a in dtypes
        and b in dtypes
        and (a in OCP_DTYPES) == (b in OCP_DTYPES)
        and (a in E4M3_DTYPES or b in E4M3_DTYPES)
    )


@compat.constant_result  # so that it warns while compiling, without a graph break
def _warn_if_gpu(kind: Kind | None, a: torch.dtype, b: torch.dtype, device: torch.device) -> bool:
    if device.type == "meta" or device in _warned:
        return False
    _warned.add(device)
    warnings.warn(
        f"{device} has no native matmul for {a} × {b} with {kind or 'these'} scales. It is "
        "emulated exactly in float32, and will not be faster than 16-bit training. "
        "`fp8dist doctor` lists the recipes that are native here; emulate=True silences this.",
        stacklevel=3,
    )
    return True


_warned: set[torch.device] = set()


def _emulate(a: Quantized, b: Quantized, out_dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    x, y = reference.dequantize(a), reference.dequantize(b)
    if not compat.is_exporting() and _rounds_float32(x):
        x, y = x.double(), y.double()
    out = F.linear(x, y, None if bias is None else bias.to(x.dtype))
    return compat.as_dtype(out, out_dtype)


def _rounds_float32(x: Tensor) -> bool:
    """Whether the user lets float32 matmuls round their operands, to TF32 or bfloat16."""
    library = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return (x.is_cuda or x.is_cpu) and library.matmul.fp32_precision in ("tf32", "bf16")


# In a graph the emulation is one op. Written inline, it would tempt the partitioner to keep the
# decoded float32 operands for backward instead of their bytes.
@torch.library.custom_op("fp8dist::emulated_mm", mutates_args=())
def _emulated_mm(
    a: Tensor,
    a_scale: Tensor,
    a_grid: list[int],
    b: Tensor,
    b_scale: Tensor,
    b_grid: list[int],
    out_dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    # A back end may run the graph under the autocast that the traced code had turned off.
    with torch.autocast(a.device.type, enabled=False):
        return _emulate(
            _unflatten(a, a_scale, a_grid), _unflatten(b, b_scale, b_grid), out_dtype, bias
        )


@_emulated_mm.register_fake
def _(
    a: Tensor,
    a_scale: Tensor,
    a_grid: list[int],
    b: Tensor,
    b_scale: Tensor,
    b_grid: list[int],
    out_dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


def _flatten(q: Quantized) -> tuple[Tensor, Tensor, list[int]]:
    return q.data, q.scale, [q.block[0] or 0, q.block[1] or 0, *q.offset]


def _unflatten(data: Tensor, scale: Tensor, grid: list[int]) -> Quantized:
    return Quantized(data, scale, (grid[0] or None, grid[1] or None), tuple(grid[2:]))
