"""Sees through DDP, compilation, checkpointing and PEFT, to the model that a server will load."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fp8dist import compat
from fp8dist.convert import strip_float8_state
from fp8dist.export.shards import Shard, part_of
from fp8dist.kernels import Format, dequantize
from fp8dist.names import tied_parameters, unwrapped
from fp8dist.runtime import weights_of
from fp8dist.scaling.spans import spans_of
from fp8dist.weights.frozen import frozen_shard


class PlainModel:
    """A model's layers and tensors under the names that they have without any wrapper.

    Adapters are merged as their layer is read, into a copy. The model itself never changes.

    Args:
        read: gives the value of a key of `model.state_dict()`, if the model is on the meta device.
    """

    def __init__(self, model: nn.Module, read: Callable[[str], Tensor] | None = None) -> None:
        self.gathered_as: dict[nn.Module, torch.dtype | None] = {}
        """The dtype in which FSDP gathers a module's high-precision parameters."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a gathered weight is no longer the master copy
                self.gathered_as |= compat.fsdp_gathered_dtypes(module)
        state = _state(model)
        if read is None and any(tensor.is_meta for tensor in state.values()):
            raise ValueError("The model is on the meta device. Load its weights first.")
        self.is_sharded = any(isinstance(tensor, DTensor) for tensor in state.values())
        self.root = _innermost(model)
        path = next(name for name, module in model.named_modules() if module is self.root)
        prefix = unwrapped(f"{path}.").lstrip(".")
        self._read = read or state.__getitem__
        self._keys = {
            unwrapped(key).removeprefix(prefix): key
            for key in state
            if unwrapped(key).startswith(prefix)
        }
        self._spans = {key: spans_of(state[stored]) for key, stored in self._keys.items()}

        self.adapters: dict[str, Any] = {}
        """PEFT's outermost wrappers, by the name of the layer that each stands in for."""
        self.layers: dict[str, nn.Module] = {}
        for name, module in self.root.named_modules():
            if self._adapter_around(name := unwrapped(name)) is None:
                if (base := _adapted_layer(module)) is not None:
                    self.adapters[name] = module
                self.layers[name] = module if base is None else base

        self.shapes = {
            key: _on_meta(state[stored])
            for key, stored in self._keys.items()
            if self._adapter_around(key) is None
        }
        """A meta tensor for each key."""
        groups = (list(map(unwrapped, group)) for group in tied_parameters(self.root))
        # Merging gives a layer a weight of its own, so an adapter ends a tie.
        self.ties = [[key for key in group if key in self.shapes] for group in groups]
        self.ties = [group for group in self.ties if len(group) > 1]
        self._bases: dict[str, str] = {}
        """For each key of an adapted layer, that of the tensor inside the wrapper."""
        for name, adapter in self.adapters.items():
            path = next(path for path, m in adapter.named_modules() if m is self.layers[name])
            for key, tensor in _state(self.layers[name]).items():
                self.shapes[f"{name}.{key}"] = _on_meta(tensor)
                self._bases[f"{name}.{key}"] = unwrapped(f"{name}.{path}.{key}")
        self._enabled = {name for name, each in self.adapters.items() if not each.disable_adapters}
        self.merged = {
            name
            for name, adapter in self.adapters.items()
            if name in self._enabled or not _leaves_base_alone(adapter)
        }
        """The layers that are read through PEFT's merge, and not as they are."""
        self._four_bit_bases = _four_bit_bases(self.root) if self.merged else {}

    def is_merged(self, key: str) -> bool:
        return self._adapter_around(key) in self.merged

    def shard(self, key: str, *, adapted: bool = True) -> Shard:
        """This rank's part. If the model is sharded, all ranks read the same keys in order."""
        if (name := self._adapter_around(key)) is None:
            return self._as_adapters_saw(key)
        adapter, is_enabled = self.adapters[name], adapted and name in self._enabled
        if not is_enabled and _leaves_base_alone(adapter):
            return self._as_adapters_saw(self._bases[key])
        clone = self._copy(adapter, name, _only_adds(adapter))
        with torch.autocast(next(clone.parameters()).device.type, enabled=False):
            merged = _merge(clone, is_enabled)
        whole = _state(merged)[key.removeprefix(f"{name}.")].detach()
        spans = self._spans.get(self._bases[key])
        if spans is None or whole.shape != self.shapes[key].shape:
            return Shard.of(whole)
        return Shard(part_of(whole, spans), spans)

    def _as_adapters_saw(self, key: str) -> Shard:
        """Adapters learn the error of a base in four bits, so they must be merged into that."""
        shard = Shard.of(self._read(self._keys[key]))
        if (format := self._four_bit_bases.get(key)) is None:
            return shard
        return shard._replace(local=dequantize(shard.cast(format)))

    def _adapter_around(self, key: str) -> str | None:
        while key := key.rpartition(".")[0]:
            if key in self.adapters:
                return key
        return None

    def _copy(self, module: nn.Module, name: str, only_adds: bool) -> Any:
        """A copy with whole float32 parameters. `deepcopy` would follow hooks into FSDP's state.

        If the adapter `only_adds` to the base, the other ranks' parts of that are left as zeros.
        """
        clone = object.__new__(type(module))
        for attribute, value in vars(module).items():
            is_container = isinstance(value, dict | list | set)
            vars(clone)[attribute] = copy.copy(value) if is_container else value
            if attribute.endswith("_hooks") and is_container:
                vars(clone)[attribute].clear()
        for attribute, child in module.named_children():
            clone.add_module(attribute, self._copy(child, f"{name}.{attribute}", only_adds))
        for attribute, own in module.named_parameters(recurse=False):
            key = unwrapped(f"{name}.{attribute}")
            shard = self._as_adapters_saw(key) if key in self._keys else Shard.of(own)
            if only_adds and key in self._bases.values():
                whole = shard.among_zeros()
            else:
                whole = shard.whole().to(torch.float32, copy=True)
            # Not an assignment, which a float8 layer would report to the state that it shares.
            vars(clone)["_parameters"][attribute] = nn.Parameter(whole)
        return clone


def _four_bit_bases(root: nn.Module) -> dict[str, Format]:
    """The weights that do not train, and that each forward casts to four bits, by their keys."""
    casts = {
        unwrapped(f"{path}.{kind}").lstrip("."): state.stored_cast()
        for path, layer in root.named_modules()
        for kind, state in weights_of(layer).items()
        if not (weight := getattr(layer, kind)).requires_grad and frozen_shard(weight) is None
    }
    return {key: cast.format for key, cast in casts.items() if cast and cast.format.outer_block}


def _innermost(model: Any) -> nn.Module:
    if isinstance(model, DataParallel | DistributedDataParallel):
        return _innermost(model.module)
    children = dict(model.named_children())
    if len(children) == 1 and not unwrapped(name := next(iter(children))):
        return _innermost(children[name])
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model  # type: ignore[no-any-return]
    inner = (
        model.base_model.model if isinstance(model, peft.PeftMixedModel) else model.get_base_model()
    )
    inside = set(inner.parameters())
    if stray := next((name for name, p in model.named_parameters() if p not in inside), None):
        raise ValueError(
            f"PEFT cannot merge {stray} into the model's weights, so an export would lose it. "
            "Save the adapter with model.save_pretrained."
        )
    return _innermost(inner)


def _adapted_layer(module: Any) -> nn.Module | None:
    """The layer inside one of PEFT's wrappers, or `None` for any other module."""
    if "peft" not in sys.modules:
        return None
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, AuxiliaryTrainingWrapper):
        module = module.original_module
    elif not isinstance(module, BaseTunerLayer):
        return None
    layer: nn.Module = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    return layer


def _leaves_base_alone(adapter: Any) -> bool:
    """Whether the layer inside holds the values that a forward without the adapter uses."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in adapter.modules() if isinstance(module, BaseTunerLayer)]
    return isinstance(adapter, BaseTunerLayer) and not any(layer.merged for layer in layers)


def _only_adds(adapter: Any) -> bool:
    """Whether a merged value depends on no other value of the base: true of LoRA, not of DoRA."""
    from peft.tuners.lora import LoraLayer

    wrappers = [module for module in adapter.modules() if _adapted_layer(module) is not None]
    return all(isinstance(each, LoraLayer) and not each.lora_variant for each in wrappers)


@torch.no_grad()
def _merge(adapter: Any, is_enabled: bool) -> Any:
    """The plain layer that computes what `adapter` does, by PEFT's own merge, or its base."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper

    if not is_enabled:
        if isinstance(adapter, ModulesToSaveWrapper):
            return adapter.original_module  # before PEFT 0.22, unloading gives the trained copy
        for layer in adapter.modules():
            if isinstance(layer, BaseTunerLayer) and layer.merged:
                layer.unmerge()  # as its next forward would
    if hasattr(adapter, "unload_and_optionally_merge_module"):
        return adapter.unload_and_optionally_merge_module(is_enabled, False, None)
    if is_enabled and not adapter.merged:
        adapter.merge()
    return adapter.get_base_layer()


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Without `keep_vars`, all weights that are frozen in float8 would be dequantized at once."""
    return strip_float8_state(module.state_dict(keep_vars=True))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
