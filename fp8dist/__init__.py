"""Float8 training for PyTorch on many devices.

The public names are those in `__all__`, here and in `fp8dist.parallel_styles`. All other modules
are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8dist.config import (
        CastConfig,
        Float8GemmConfig,
        Float8LinearConfig,
        Float8LinearRecipeName,
        ScalingGranularity,
        ScalingType,
    )
    from fp8dist.convert import (
        convert_from_float8_training,
        convert_to_float8_training,
        strip_float8_state,
    )
    from fp8dist.diagnostics.monitor import monitor_numerics
    from fp8dist.export import export_model, serving_weights
    from fp8dist.freeze import freeze_in_float8
    from fp8dist.inventory import conversion_report
    from fp8dist.layers import Float8Linear
    from fp8dist.optim import Float8AdamW
    from fp8dist.stepping import (
        precompute_float8_dynamic_scale_for_fsdp,
        sync_float8_amax_and_scale_history,
    )
    from fp8dist.tensor import Float8Tensor, grad_to_float8, to_float8

__all__ = [
    "CastConfig",
    "Float8AdamW",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "Float8Tensor",
    "ScalingGranularity",
    "ScalingType",
    "conversion_report",
    "convert_from_float8_training",
    "convert_to_float8_training",
    "export_model",
    "freeze_in_float8",
    "grad_to_float8",
    "monitor_numerics",
    "precompute_float8_dynamic_scale_for_fsdp",
    "serving_weights",
    "strip_float8_state",
    "sync_float8_amax_and_scale_history",
    "to_float8",
]

_HOMES = (
    "config",
    "tensor",
    "layers",
    "convert",
    "freeze",
    "inventory",
    "stepping",
    "optim",
    "diagnostics.monitor",
    "export",
)

_ONLY_IN_TORCHAO = {
    "_auto_filter_for_recipe": "Its thresholds are those of torchao's kernels. Run `fp8dist bench` "
    "with your layers' shapes, and leave out with module_filter_fn those that do not gain.",
    "FP8Granularity": "It describes torchao's inference quantization, so import it from "
    "torchao.float8. A training recipe takes fp8dist.ScalingGranularity.",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the command line can answer without importing torch.
    if name in __all__:
        importlib.import_module(f"{__name__}.runtime.patches")  # DTensor needs them at once
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    if name in _ONLY_IN_TORCHAO:  # `from … import` would drop the text of an AttributeError
        raise ImportError(f"fp8dist has no {name}. {_ONLY_IN_TORCHAO[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
