"""What the layers of a model share during one forward of it."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.scaling.cache import CastCache
from fp8dist.weights import WeightState, amax
from fp8dist.weights.fsdp import Message

KEPT_SHARD = 1 << 23
"""The most elements of a shard whose cast is kept. By an estimate from its bandwidth, a GPU casts
that many while the host launches the next cast, so keeping more would save little."""


class ForwardPass:
    """One call of a root module. It also serves that call's recomputation and backward.

    Nothing can tell reliably that a weight has changed, so nothing is carried from one forward to
    the next. A layer that is called outside any forward agrees on its own weight's amaxes.
    """

    def __init__(self, root: int, weights: dict[WeightState, amax.ShardedWeight]) -> None:
        """Agrees on the amaxes of `weights`, in one all-reduce for each mesh."""
        self.root = root
        """The `id` of the module that was called."""
        # A recomputation stops by an exception, and serves only the backward that it is part of.
        self.is_running = not compat.in_backward()
        self.is_held = False
        """Whether it spans several calls of the root, with their backwards."""
        self._trains = torch.is_grad_enabled()
        self.is_captured = compat.is_capturing()
        """A CUDA graph and eager code share nothing, since neither sees the other's writes."""
        tables = amax.agree(list(weights.values())) if weights else []
        self.weight_amaxes = dict(zip(weights, tables, strict=True))
        """The amax of each block of each global weight."""
        scales = amax.gathered_scales(list(weights.values()), tables)
        self.weight_scales = dict(zip(weights, scales, strict=True))
        """The scales of those blocks, for most weights that FSDP gathers."""
        self._versions = {weight: _version(sharded.weight) for weight, sharded in weights.items()}
        self._agreed: torch.Event | None = None
        if tables and tables[-1].is_cuda:
            self._agreed = torch.Event(tables[-1].device)
            self._agreed.record()
        self.casts = CastCache()
        """Those of the layers' inputs and gradients."""
        self._shards: dict[WeightState, tuple[object, Message]] = {}

    def end(self) -> None:
        """The cache stays in use, for a recomputation and for the gradients."""
        self.is_running = False
        self.casts.forget_last()

    def expire(self) -> None:
        """Ends it for good, since the weights may change now."""
        self.end()
        self.is_held, self._shards = False, {}

    def take_shard(self, weight: WeightState, parameter: Tensor) -> Message | None:
        """The cast that an earlier gather has sent. Backward's gather is the last to need it."""
        shards = self._shards
        conditions, message = (shards.get if self.is_held else shards.pop)(weight, (None, None))
        return message if message is not None and conditions == _conditions(parameter) else None

    def keep_shard(self, weight: WeightState, parameter: Tensor, message: Message) -> None:
        """Keeps a cast for the next gather, if there will be one and the memory is well spent."""
        data = message.tensors[0]
        is_needed = self.is_held or (self._trains and not compat.in_backward())
        is_cheap = data.numel() <= KEPT_SHARD and data.device == parameter.device  # not offloaded
        if is_needed and is_cheap and not weight.config.force_recompute_fp8_weight_in_bwd:
            self._shards[weight] = _conditions(parameter), message

    def amaxes_of(self, weight: WeightState, parameter: Tensor) -> Tensor | None:
        """Those agreed on, unless the parameter has been written since, as by a hook."""
        table = self.weight_amaxes.get(weight)
        return None if table is None or self._versions[weight] != _version(parameter) else table

    def wait_for_amaxes(self) -> None:
        """For a reader on another stream, as FSDP's gather is."""
        if self._agreed is not None:
            self._agreed.wait()


def _conditions(parameter: Tensor) -> object:
    """What must be unchanged for a cast to serve again. Another stream would not wait for it."""
    local = compat.local_tensor(parameter)
    stream = compat.raw_stream(local.get_device()) if local.is_cuda else None
    return id(local), _version(parameter), stream


def _version(parameter: Tensor) -> int:
    return 0 if parameter.is_inference() else compat.version(parameter)
