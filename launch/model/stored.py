"""The tensors of a checkpoint, as the model wants them, to be read a slice at a time.

A `StoredTensor` is a tensor of the files, a quantized one with its scales, the result of one of
transformers' conversion rules, or one with rows for new tokens.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fp8dist.export import hub_keys
from fp8dist.kernels import Format
from fp8dist.kernels.packing import Packing, unpack
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub, modules

Region = tuple[slice, ...]
"""A slice with a start and a stop for each dim."""
_ROWS = 4096


class StoredTensor(ABC):
    shape: tuple[int, ...]

    @abstractmethod
    def __getitem__(self, region: Region) -> Tensor:
        """The values in `region`, in high precision."""

    def whole(self) -> Tensor:
        return self[tuple(slice(0, size) for size in self.shape)]


class FileTensor(StoredTensor):
    """A tensor just as a safetensors file holds it."""

    def __init__(self, file: Any, key: str) -> None:
        self._slice = file.get_slice(key)
        self.shape, self.dtype = tuple(self._slice.get_shape()), self._slice.get_dtype()

    def __getitem__(self, region: Region) -> Tensor:
        tensor: Tensor = self._slice[region or ...]
        return tensor


class ScaledTensor(StoredTensor):
    """Float8 `data`, and a `scale` by which to multiply each `block` of it."""

    def __init__(self, data: FileTensor, scale: FileTensor, declared_block: Sequence[int]) -> None:
        self.data, self.scale, self.shape = data, scale, data.shape
        self.grid = (*scale.shape, *[1] * (len(data.shape) - len(scale.shape)))
        declared = (*[1] * (len(data.shape) - len(declared_block)), *declared_block)
        self.block = tuple(map(_block_length, data.shape, self.grid, declared))

    def scales(self) -> Tensor:
        """One for each block: float32, or the exponents of MXFP8 as bytes."""
        scale = self.scale.whole().reshape(self.grid)
        return scale.view(torch.uint8) if scale.element_size() == 1 else scale.float()

    def fits(self, format: Format) -> bool:
        """Whether a cast to `format` has this dtype, these blocks and this kind of scale."""
        dtype = torch.float8_e4m3fn if self.data.dtype == "F8_E4M3" else torch.float8_e5m2
        sides = zip(self.shape, self.block, format.block, strict=True)
        return (
            all(min(size, ours) == min(size, theirs or size) for size, ours, theirs in sides)
            and dtype == format.dtype
            and (self.scales().dtype == torch.uint8) == (format.rule == "e8m0")
        )

    def __getitem__(self, region: Region) -> Tensor:
        scale = self.scales()
        scale = scale.view(torch.float8_e8m0fnu).float() if scale.dtype == torch.uint8 else scale
        for dim, (part, length) in enumerate(zip(region, self.block, strict=True)):
            if self.grid[dim] > 1:
                scale = scale.index_select(dim, torch.arange(part.start, part.stop) // length)
        return self.data[region].float() * scale


class Nvfp4Tensor(StoredTensor):
    """A matrix with two values in a byte, an e4m3 `scale` for every 16, and one `outer` scale."""

    def __init__(self, data: FileTensor, scale: FileTensor, outer: Tensor) -> None:
        self.data, self.scale, self.outer = data, scale, outer
        self.shape = (*data.shape[:-1], 2 * data.shape[-1])
        found = data.dtype, scale.dtype, len(self.shape), scale.shape, outer.numel()
        if found != ("U8", "F8_E4M3", 2, (self.shape[0], math.ceil(self.shape[-1] / 16)), 1):
            raise ValueError("NVFP4 has an e4m3 scale for every 16 values, and one global scale.")

    def codes(self, region: Region) -> Tensor:
        rows, columns = region
        data = self.data[rows, slice(columns.start // 2, (columns.stop + 1) // 2)]
        values = unpack(data, Packing(1)).float()
        return values.narrow(1, columns.start % 2, columns.stop - columns.start)

    def scales(self, region: Region) -> Tensor:
        """One for each value."""
        rows, columns = region
        return self.scale[(rows,)].float()[:, torch.arange(columns.start, columns.stop) // 16]

    def __getitem__(self, region: Region) -> Tensor:
        return self.codes(region) * self.scales(region) * self.outer


class Mxfp4Experts(StoredTensor):
    """GPT-OSS's experts: two values in a byte, in blocks of 32, and transposed."""

    def __init__(self, blocks: FileTensor, scales: FileTensor) -> None:
        self.blocks, self.scales = blocks, scales
        experts, columns, groups, pairs = blocks.shape
        self.shape = (experts, groups * pairs * 2, columns)

    def __getitem__(self, region: Region) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, rows, columns = region
        packed = self.blocks[experts, columns], self.scales[experts, columns]
        return convert_moe_packed_tensors(*packed, dtype=torch.float32)[:, rows]


class ConvertedTensor(StoredTensor):
    """The result `key` of a rule that rearranges values. Any slice of it needs all its sources."""

    def __init__(
        self,
        conversion: hub_keys.Conversion,
        key: str,
        shape: Sequence[int],
        sources: Mapping[str, StoredTensor],
    ) -> None:
        self.conversion, self.key, self.shape, self.sources = conversion, key, (*shape,), sources

    def __getitem__(self, region: Region) -> Tensor:
        if not (experts := self.conversion.by_expert()):
            return self._convert(self.conversion)[region]
        # A layer's experts can be tens of GB, so read only those in the region, one at a time.
        values = torch.empty([part.stop - part.start for part in region], dtype=torch.float32)
        for index, expert in enumerate(experts[region[0]]):
            values[index] = self._convert(expert)[0][region[1:]]
        return values

    def parts(self) -> list[StoredTensor]:
        return [self.sources[key] for key in self.conversion.sources]

    def matrices(self) -> list["ConvertedTensor"]:
        """A stack of one for each expert, if the files hold them apart."""
        shape, experts = (1, *self.shape[1:]), self.conversion.by_expert()
        return [ConvertedTensor(each, self.key, shape, self.sources) for each in experts] or [self]

    def _convert(self, conversion: hub_keys.Conversion) -> Tensor:
        return conversion.apply(lambda key: self.sources[key].whole())[self.key]


class GrownTensor(StoredTensor):
    """`old` with further rows, which are the mean of its own.

    A new token's logit is then the mean of all others, so it takes almost no probability from them.
    """

    def __init__(self, old: StoredTensor, rows: int) -> None:
        self.old, self.shape = old, (rows, *old.shape[1:])

    def __getitem__(self, region: Region) -> Tensor:
        rows, *rest = region
        values = torch.empty([part.stop - part.start for part in region], dtype=torch.float32)
        if known := max(0, min(rows.stop, self.old.shape[0]) - rows.start):
            values[:known] = self.old[(slice(rows.start, rows.start + known), *rest)]
        if known < len(values):
            values[known:] = self._mean()[(*rest,)]
        return values

    def _mean(self) -> Tensor:
        """Of whole rows, so that it is the same in every layout."""
        count, rest = self.old.shape[0], [slice(0, size) for size in self.shape[1:]]
        parts = (slice(at, min(at + _ROWS, count)) for at in range(0, count, _ROWS))
        return (
            torch.stack([self.old[(part, *rest)].double().sum(0) for part in parts]).sum(0) / count
        )


def open_file(path: Path) -> dict[str, FileTensor]:
    """The file stays mapped for as long as one of its tensors is in use."""
    file: Any = safe_open(path, "pt")
    return {key: FileTensor(file, key) for key in file.keys()}  # noqa: SIM118


def open_checkpoint(job: Job) -> dict[str, StoredTensor]:
    """The tensors of `model.name` by the hub's keys, each quantized one joined with its scales."""
    tensors: dict[str, FileTensor] = {}
    for path in hub.weight_files(job):
        try:
            tensors |= open_file(path)
        except SafetensorError as error:
            raise job.error("model.name", f"{path} is damaged ({error}).") from None
    return _with_scales(job, tensors)


def for_model(
    job: Job, model: nn.Module, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The same tensors by the model's own keys, as `from_pretrained` would arrange them."""
    arranged: dict[str, StoredTensor] = {}
    wanted = model.state_dict()
    for conversion in hub_keys.from_hub(model, stored):
        first = next(iter(conversion.sources))
        if conversion.converter is None or conversion.name not in wanted:
            arranged[conversion.name] = stored[first]
            continue
        try:
            results = conversion.apply(lambda key: torch.empty(stored[key].shape, device="meta"))
        except (RuntimeError, ValueError) as error:
            raise job.error(
                "model.name",
                f"{first} and the tensors that go with it do not add up to {conversion.name} "
                f"({error}). The files are incomplete, or belong to another model.",
            ) from None
        for key, result in results.items():
            arranged[key] = ConvertedTensor(conversion, key, result.shape, stored)
    arranged = _untied(job, model, arranged) | arranged
    return arranged | _grown(job, model, arranged)


def _untied(job: Job, model: Any, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A head that the files tie to the embedding starts as that, also where the job unties it."""
    is_untied = job.model.config.get("tie_word_embeddings") is False and job.model.factory is None
    if not (is_untied and hub.is_published_tied(job)):
        return {}
    keys = {parameter: key for key, parameter in model.named_parameters()}
    head, embedding = (keys[m.weight] for m in (modules.head(model), model.get_input_embeddings()))
    return {head: stored[embedding]} if embedding in stored else {}


def _grown(job: Job, model: nn.Module, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors with a row for each token, if the model has more tokens than its files.

    Its adapter may also have been trained without the files' spare rows.
    """
    size = getattr(hub.text_config(model), "vocab_size", 0)
    published = hub.published_vocabulary(job)
    return {
        key: GrownTensor(stored[key], size)
        for key, wanted in model.named_parameters(remove_duplicate=False)
        if (size > published or (size < published and job.model.adapter)) and key in stored
        if (stored[key].shape[:1], wanted.shape[:1]) == ((published,), (size,))
    }


def _with_scales(job: Job, tensors: dict[str, FileTensor]) -> dict[str, StoredTensor]:
    in_nvfp4 = _take_nvfp4(job, tensors)
    joined: dict[str, StoredTensor] = {**tensors, **in_nvfp4}
    block = hub.declared_block(job)
    for key, tensor in tensors.items():
        if (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in tensors:
            joined[name] = Mxfp4Experts(tensor, tensors[f"{name}_scales"])
            del joined[key], joined[f"{name}_scales"]
            continue
        layer = key.removesuffix(".weight")
        spellings = (f"{key}_scale_inv", f"{key}_scale", f"{layer}.scale")
        scale = next((name for name in spellings if name in tensors), None)
        if scale and tensor.dtype in ("I8", "U8"):
            raise job.error("model.name", f"{key} is quantized to integers. {hub.DEQUANTIZE}")
        if tensor.dtype in ("F8_E4M3", "F8_E5M2"):
            if scale is None:
                raise job.error("model.name", f"{key} is float8, but the files lack its scales.")
            try:
                joined[key] = ScaledTensor(tensor, tensors[scale], block)
            except ValueError as error:
                raise job.error("model.name", f"{scale} does not fit its weight: {error}") from None
            # Training scales activations afresh.
            for name in (scale, f"{layer}.input_scale", f"{layer}.activation_scale"):
                joined.pop(name, None)
    return joined


def _take_nvfp4(job: Job, tensors: dict[str, FileTensor]) -> dict[str, Nvfp4Tensor]:
    """Takes those of compressed-tensors and of ModelOpt out of `tensors`."""
    found = {}
    for key in [
        key for key in tensors if key.endswith((".weight_global_scale", ".weight_scale_2"))
    ]:
        layer, _, kind = key.rpartition(".")
        outer, name = tensors.pop(key).whole().float().squeeze(), "weight"
        if kind == "weight_global_scale":  # which is a divisor
            outer, name = outer.reciprocal(), "weight_packed"
        if f"{layer}.pre_quant_scale" in tensors:
            raise job.error("model.name", f"{layer} scales its inputs, as in AWQ. {hub.DEQUANTIZE}")
        try:
            data, scale = tensors.pop(f"{layer}.{name}"), tensors.pop(f"{layer}.weight_scale")
            found[f"{layer}.weight"] = Nvfp4Tensor(data, scale, outer)
        except KeyError as error:
            raise job.error("model.name", f"the files have {key}, but lack {error}.") from None
        except ValueError as error:
            raise job.error("model.name", f"{layer} does not fit its scales: {error}") from None
        for unused in ("input_global_scale", "input_scale", "weight_shape"):
            tensors.pop(f"{layer}.{unused}", None)
    return found


def _block_length(size: int, scales: int, declared: int) -> int:
    """How many values along one dim share a scale. Only a declared block may end early."""
    if math.ceil(size / declared) == scales:
        return declared
    if size % scales:
        raise ValueError(f"{scales} scales cannot cover {size} values.")
    return size // scales
