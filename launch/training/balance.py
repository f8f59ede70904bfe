"""Keeps the experts of a mixture evenly loaded, and measures their load.

The balancing loss of one layer and sequence is `E × Σ share[e] × probability[e]` over the E
experts: the choices of each per token, times the router's mean probability for it. transformers
pools all layers and all sequences that a rank happens to hold. Taken by layer and sequence, it is
the same in every layout. Its tokens and their weights are those of the job's loss.

It is computed in each router's backward, and its gradient joins there. So the model returns nothing
more, and neither checkpointing nor evaluation counts a token twice.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.launch.data.words import IGNORE
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job
from fp8dist.launch.model import hub, modules
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.scaling.spans import Span, mesh_axis

_COEFFICIENT = "router_aux_loss_coef"
_BIAS = "e_score_correction_bias"


class _Router(NamedTuple):
    module: nn.Module
    logits_at: int
    """The place of its logits among its results."""


class Balance:
    """Watches the routers of one model. All ranks must make the same calls."""

    def __init__(self, job: Job, model: nn.Module, routers: list[_Router], mesh: Mesh) -> None:
        self.job, self.routers, self.mesh = job, routers, mesh
        self.coefficient = _coefficient(job, model)
        self.top_k = modules.experts_per_token(model) or 1
        self.experts = max(getattr(router.module, "num_experts", 0) for router in routers)
        # With `ep`, each tensor-parallel rank routes a slice of the sequence. Without, all of it.
        is_sliced = mesh.layout.tp > 1 and mesh.ep is not None
        self.slices = (mesh_axis(mesh.tp, 0),) if is_sliced else ()
        self.batch: MicroBatch | None = None
        """The micro-batch whose forward runs next."""
        shape = len(routers), 1 + self.experts
        self.sums = torch.zeros(shape, dtype=torch.float64, device=mesh.device_type)
        """For each layer, its loss in this step and then the choices of each expert."""
        for layer, router in enumerate(routers):
            # First, so that it sees this rank's own tensors under any parallel style.
            router.module.register_forward_hook(
                compat.never_compiled(self._hook(layer)), prepend=True
            )

    def begin_step(self) -> None:
        """Clears the sums, which stay in place for a CUDA graph to add to."""
        self.sums.zero_()

    def end_step(self) -> None:
        dist.all_reduce(self.sums)
        self.batch = None

    def figures(self) -> dict[str, float]:
        """Those of the last step, over all ranks."""
        layout, sums = self.mesh.layout, self.sums.cpu()
        ranks = layout.dp * layout.cp * (1 if self.slices else layout.tp)
        figures = {"balancing_loss": sums[:, 0].mean().item() / ranks} if self.coefficient else {}
        load = sums[sums[:, 1:].any(1), 1:]  # a layer that needs no gradient has no backward
        if load.numel():
            figures["busiest_expert"] = (load.amax(1) / load.mean(1)).max().item()
            figures["idle_experts"] = (load == 0).double().mean().item()
        return figures

    def move_biases(self) -> None:
        """Favours the experts that had less than their share in the last step."""
        if rate := self.job.optimizer.router_bias_rate:
            for router, load in zip(self.routers, self.sums[:, 1:], strict=True):
                bias = getattr(router.module, _BIAS, None)
                if bias is not None and not bias.is_meta:  # or it is another stage's
                    bias += rate * (load.mean() - load).sign().to(bias.dtype)

    def describe(self) -> str:
        means = [f"a loss with the coefficient {self.coefficient:g}"] if self.coefficient else []
        rate = self.job.optimizer.router_bias_rate
        means += [f"a bias that moves by {rate:g} a step"] if rate else []
        text = f"Experts are balanced by {' and '.join(means)}." if means else ""
        text = text or "Nothing balances the experts' load."
        if not rate and _has_bias(self.routers):
            text += " The routers' bias stays as it is; optimizer.router_bias_rate would move it."
        return text

    def _hook(self, layer: int) -> Any:
        def join(module: nn.Module, args: Any, output: tuple[Tensor, ...]) -> Any:
            if self.batch is None or not torch.is_grad_enabled():
                return None
            results, logits = list(output), output[self.routers[layer].logits_at]
            choices = next((t for t in output if not t.is_floating_point()), None)
            if choices is None:  # Llama 4's router gives a score for every expert
                choices = logits.topk(self.top_k).indices
            at = next(i for i, t in enumerate(output) if t.is_floating_point() and t is not logits)
            results[at] = _Join.apply(output[at], logits, choices, self, layer, self.batch)
            return tuple(results)

        return join

    def count(
        self, layer: int, batch: MicroBatch, logits: Tensor, choices: Tensor
    ) -> Tensor | None:
        """Enters a layer's load and loss. Returns the gradient for its logits, if there is one."""
        start, length = Span(batch.targets.shape[1], self.slices).bounds()
        counted = (batch.targets.narrow(1, start, length) != IGNORE).float() * (batch.weight != 0)
        sequences, top_k = len(counted), choices.shape[-1]
        load = counted.new_zeros(sequences, self.experts).scatter_add_(
            1, choices.reshape(sequences, length * top_k), counted.repeat_interleave(top_k, dim=1)
        )
        self.sums[layer, 1:] += load.sum(0)
        if not self.coefficient:
            return None
        for other_parts in (self.mesh.tp if self.slices else None, self.mesh.cp):
            if other_parts is not None:
                dist.all_reduce(load, group=other_parts.get_group())
        share = (top_k * load / load.sum(1, keepdim=True).clamp_min(1))[:, None]
        probability = logits.reshape(sequences, length, self.experts).float().softmax(-1)
        by_token = (probability * share).sum(-1, keepdim=True)
        weight = counted[..., None] * (batch.weight * self.experts)
        self.sums[layer, 0] += (weight * by_token).sum()
        gradient = weight * probability * (share - by_token)  # through the softmax
        return (gradient * (self.coefficient / len(self.routers))).view_as(logits).to(logits.dtype)


class _Join(torch.autograd.Function):
    """Passes the routing weights on. In backward, it gives the logits the loss's gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, logits: Tensor, choices: Tensor, *call: Any) -> Tensor:
        ctx.save_for_backward(logits, choices)
        ctx.balance, ctx.layer, ctx.batch = call
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_logits = ctx.balance.count(ctx.layer, ctx.batch, *ctx.saved_tensors)
        return grad, for_logits, None, None, None, None


def watch_routers(job: Job, model: nn.Module, mesh: Mesh) -> Balance | None:
    """The `Balance` of a model that has routers."""
    routers = list(routers_of(model))
    if _coefficient(job, model) and not routers:
        raise job.error(
            "train.balancing_loss",
            f"the model's config has a {_COEFFICIENT}, but its routers are of a form that a job "
            "cannot balance. Set this key to false to train without that loss.",
        )
    if job.optimizer.router_bias_rate and not _has_bias(routers):
        raise job.error("optimizer.router_bias_rate", f"no router of this model has an {_BIAS}.")
    return Balance(job, model, routers, mesh) if routers else None


def _coefficient(job: Job, model: nn.Module) -> float:
    configured = getattr(hub.text_config(model), _COEFFICIENT, None) or 0.0
    return configured if job.train.balancing_loss else 0.0


def routers_of(model: nn.Module) -> Iterator[_Router]:
    """The modules whose logits transformers would record, if they only route."""
    tables = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
    recorders = [table["router_logits"] for table in tables if "router_logits" in table]
    places = {r.target_class: r.index for r in recorders if hasattr(r, "target_class")}
    for module in model.modules():
        at = next((places[kind] for kind in type(module).__mro__ if kind in places), None)
        if at is not None and hasattr(module, "num_experts") and hasattr(module, "weight"):
            yield _Router(module, at)


def _has_bias(routers: list[_Router]) -> bool:
    return any(_BIAS in dict(router.module.named_buffers()) for router in routers)
