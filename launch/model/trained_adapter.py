"""The values that `model.adapter` gives a job's weights and adapters.

PEFT loads the folder around a model that has no memory behind it, and merges one layer at a time.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist.export.unwrap import PlainModel
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub, lora, lora_experts, vocabulary
from fp8dist.launch.model.build import constructor
from fp8dist.launch.model.modules import is_elsewhere
from fp8dist.launch.model.stored import Region, StoredTensor, for_model
from fp8dist.names import tied_parameters

_KEY = "model.adapter"
_MERGE = "or set lora.rank=null to merge it and train all weights."
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")


class TrainedAdapter:
    """`files` holds the tensors of `model.name`."""

    def __init__(self, job: Job, files: Mapping[str, StoredTensor]) -> None:
        self.job, own = job, vocabulary.as_adapted(job)
        with torch.device("meta"):
            model = constructor(own)()
        self._stand_ins = _stand_in_for_files(model, for_model(own, model, files))
        tensors = model.state_dict(keep_vars=True).items()
        self.base = {key: self._stand_ins[each] for key, each in tensors if each in self._stand_ins}
        self._ties = tied_parameters(model)
        owners = dict(model.named_modules(remove_duplicate=False))
        adapted = _load(job, model)
        self._state = adapted.state_dict(keep_vars=True)
        self._plain = PlainModel(adapted, self._read)
        self._replaced = {
            key
            for key in self._plain.shapes.keys() & self.base.keys()
            for owner, _, leaf in [key.rpartition(".")]
            if getattr(owners[owner], leaf) not in self._stand_ins
        }
        """The keys for which the folder has whole tensors."""
        self._pairs = {
            f"{name}.{getattr(wrapper, 'parameter_name', 'weight')}": wrapper
            for name, outermost in self._plain.adapters.items()
            for wrapper in outermost.modules()
            if _is_plain_lora(wrapper)
        }
        """The wrappers that add `B A` to a weight and do nothing else, by that weight's key."""

    def weights(self, model: nn.Module) -> dict[str, StoredTensor]:
        """The weights that the adapter changes, other than those whose adapters `model` has."""
        goes_on = (lora.factors(model).keys() & self._pairs.keys()) - self._replaced
        with_pairs = {key.rpartition(".")[0] for key in self._pairs}
        changed: dict[str, StoredTensor] = {}
        for key in sorted(self._plain.shapes.keys() & self.base.keys()):
            is_merged = self._plain.is_merged(key) and key.rpartition(".")[0] not in with_pairs
            is_changed = key in self._pairs or key in self._replaced or is_merged
            if is_changed and key not in goes_on and not is_elsewhere(model, key):
                changed[key] = _Merged(self._plain, key)
        for tie in self._ties:  # loading refuses a tied pair that differs
            if not changed.keys().isdisjoint(tie):
                changed |= {key: _Merged(self._plain, key) for key in tie}
        if lora.config_of(model) is not None:
            self._check_none_is_frozen(model, changed)
        return changed

    def begin(self, model: nn.Module, key: str, down: Tensor, up: Tensor) -> None:
        """Writes the adapter of a weight into the first values of the job's, of any larger rank."""
        if (wrapper := self._pairs.get(key)) is None:
            return
        a, b = (part[lora.ADAPTER].weight.detach() for part in (wrapper.lora_A, wrapper.lora_B))
        if down.ndim == 3:
            a, b = lora_experts.from_peft(
                wrapper, a, b, model.get_submodule(key.rpartition(".")[0])
            )
        if (rank := b.shape[-1]) > up.shape[-1]:
            raise self.job.error(
                "lora.rank",
                f"the adapter has the rank {rank} for {key}. Raise it to that, {_MERGE}",
            )
        down[..., :rank, :] = a
        up[..., :rank] = b.float() * (wrapper.scaling[lora.ADAPTER] / lora.scale(self.job))

    def _read(self, key: str) -> Tensor:
        stored = self._stand_ins.get(tensor := self._state[key])
        return tensor.detach() if stored is None else stored.whole()

    def _check_none_is_frozen(self, model: nn.Module, changed: Mapping[str, StoredTensor]) -> None:
        """A checkpoint or an adapter export would lose the change, and float8 would round it."""
        with lora.set_aside(model):
            trained = {
                k for k, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
            }
        for key in sorted(changed.keys() - trained):
            owner = key.rpartition(".")[0]
            if lora.trains_whole(self.job, owner):
                continue
            if torch.equal(changed[key].whole().float(), self.base[key].whole().float()):
                continue
            keys = "lora.targets or lora.train_also" if key in self._pairs else "lora.train_also"
            raise self.job.error(
                _KEY,
                f"it changes {key} in a way that this job would not keep. Add "
                f"{owner.rpartition('.')[2]} to {keys}, {_MERGE}",
            )


class _Merged(StoredTensor):
    def __init__(self, plain: PlainModel, key: str) -> None:
        self.plain, self.key, self.shape = plain, key, tuple(plain.shapes[key].shape)

    def __getitem__(self, region: Region) -> Tensor:
        return self.plain.shard(self.key).whole()[region]


def _stand_in_for_files(
    model: nn.Module, base: Mapping[str, StoredTensor]
) -> dict[Tensor, StoredTensor]:
    """Gives a meta model tensors of one element. PEFT would move its own to the meta device."""
    stand_ins: dict[Tensor, Tensor] = {}
    files = {}
    for key, meta in model.state_dict(keep_vars=True).items():
        zeros = torch.zeros((), dtype=meta.dtype).expand(meta.shape)
        zeros = nn.Parameter(zeros, False) if isinstance(meta, nn.Parameter) else zeros
        owner, _, leaf = key.rpartition(".")
        setattr(model.get_submodule(owner), leaf, stand_in := stand_ins.setdefault(meta, zeros))
        if key in base:
            files[stand_in] = base[key]
    return files


def _load(job: Job, model: Any) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise job.error(_KEY, "needs PEFT: pip install peft") from None
    folder = str(job.model.adapter)
    with hub.explained(job, _KEY), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(ensure_weight_tying|adapter keys)")  # both are errors
        config = peft.PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning:
            raise job.error(_KEY, "is a learned prompt, which is no change to the weights.")
        if str(start := getattr(config, "init_lora_weights", "")).startswith(_CHANGE_THE_BASE):
            raise job.error(
                _KEY,
                f"was begun with {start}, which changes the base model too. Merge it in PEFT, and "
                "give the merged model as model.name.",
            )
        adapted = peft.PeftModel(model, config, lora.ADAPTER, low_cpu_mem_usage=True)
        result = adapted.load_adapter(
            folder, lora.ADAPTER, torch_device="cpu", low_cpu_mem_usage=True
        )
    # PEFT saves a resized embedding a second time, under a key that it does not read.
    strays = [key for key in result.unexpected_keys if ".modules_to_save." not in key]
    for keys, fault in ((result.missing_keys, "lacks"), (strays, "has a stray")):
        if keys:
            raise job.error(_KEY, f"{fault} {keys[0]}. It is incomplete, or for another model.")
    return adapted


def _is_plain_lora(wrapper: Any) -> bool:
    from peft.tuners.lora import LoraLayer

    if not isinstance(wrapper, LoraLayer) or wrapper.lora_variant:
        return False
    return lora.ADAPTER in wrapper.lora_B and wrapper.lora_B[lora.ADAPTER].bias is None
