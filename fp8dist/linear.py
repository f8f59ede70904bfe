"""Opens models that were pickled whole when their classes lived in `fp8dist.linear`.

Nothing else imports this. Each name below is one that such a pickle asks for.
"""

import sys
from typing import Any

import torch

from fp8dist.layers import Float8Layer, Float8Linear
from fp8dist.layers.base import new_layer
from fp8dist.runtime import ModelState, ModuleState
from fp8dist.runtime.hooks import _begin, _end  # noqa: F401
from fp8dist.scaling import spans
from fp8dist.weights import WeightState

for _submodule in ("layer", "rounds", "state"):
    sys.modules[f"{__name__}.{_submodule}"] = sys.modules[__name__]
vars(spans)["Cut"] = spans.MeshAxis


def _new_layer(plain: type) -> Float8Layer:
    return new_layer(Float8Linear, plain)


class Cohort:
    def __setstate__(self, old: dict[str, Any]) -> None:
        self.model = ModelState()
        self.model.data_parallel = old["data_parallel"]


class LayerState(ModuleState):
    def __setstate__(self, old: dict[str, Any]) -> None:
        histories = old["histories"]
        like = next((history.values for history in histories.values()), torch.empty(0))
        weight = WeightState(old["config"], like.new_empty(0, 0), transposed=False)
        weight.tied, weight.wants_float8_gather = old["tied"], old["wants_float8_gather"]
        for tensor, history in histories.items():
            weight.histories[tensor].load(history.values)
        ModuleState.__init__(self)
        self.model, self.weights = old["cohort"].model, {"weight": weight}
        self.__class__ = ModuleState  # type: ignore[assignment]
