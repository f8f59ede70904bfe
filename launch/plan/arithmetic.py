"""Rough figures for a layout from the sizes of a model alone, in a fraction of a millisecond.

They are for a transformer, and only decide which layouts are worth a dry step.
"""

from collections import Counter
from typing import NamedTuple

from torch import nn

from fp8dist.launch.job import Job
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.model.modules import blocks, experts_per_token, sizes
from fp8dist.launch.plan.dry_pipeline import in_flight, messages_held
from fp8dist.launch.plan.dry_step import Figures, micro_batches
from fp8dist.launch.plan.probe import Collective
from fp8dist.launch.training.loss import CHUNK_TOKENS
from fp8dist.launch.training.stages import blocks_per_stage

_BYTES_PER_FEATURE = 2.2
"""What a Llama block leaves to its backward, for each input and output of its matmuls.

Fusing halves it.
"""


class Sizes(NamedTuple):
    """Of a model. Parameters and features are those of its average block."""

    depth: int
    width: int
    key_value_width: float
    dense: float
    experts: float
    chosen: int
    """The experts that a token visits."""
    active: float
    """The parameters that a token meets."""
    features: float
    """The inputs and outputs of all matmuls that a token meets."""
    embedding: int
    trained: float
    """The share of the parameters that have gradients."""


def sizes_of(model: nn.Module) -> Sizes:
    found = list(blocks(model)) or [model]
    matrices = [p for block in found for p in block.parameters() if p.ndim > 1]
    dense, stacks = ([p for p in matrices if (p.ndim > 2) == s] for s in (False, True))
    embeddings = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
    embedding = max(embeddings or model.parameters(), key=lambda weight: weight.numel())
    chosen = (experts_per_token(model) or 1) if stacks else 0
    visited = [(1, p.shape) for p in dense] + [(chosen, p.shape[1:]) for p in stacks]
    heads = sum(sizes(model, "num_attention_heads")) or 1
    key_value_heads = sum(sizes(model, "num_key_value_heads")) or heads
    return Sizes(
        depth=len(found),
        width=embedding.shape[-1],
        key_value_width=embedding.shape[-1] * key_value_heads / heads,
        dense=sum(p.numel() for p in dense) / len(found),
        experts=sum(p.numel() for p in stacks) / len(found),
        chosen=chosen,
        active=sum(times * shape.numel() for times, shape in visited) / len(found),
        features=sum(times * sum(shape) for times, shape in visited) / len(found),
        embedding=embedding.numel(),
        trained=sum(p.numel() for p in model.parameters() if p.requires_grad)
        / sum(p.numel() for p in model.parameters()),
    )


class Sketch:
    """The arithmetic for one job and layout."""

    def __init__(self, job: Job, layout: Layout, sizes: Sizes) -> None:
        self.job, self.layout, self.sizes = job, layout, sizes
        self.count, sequences = micro_batches(job, layout)
        self.tokens = sequences * job.data.sequence_length / (layout.cp * layout.tp)
        """A rank's share of a micro-batch, as if tensor parallelism split it too."""
        self.stream = 2 * self.tokens * sizes.width
        """The bytes of those tokens between two blocks."""
        self.weight_bytes = 2 if job.float8.recipe == "none" else 1
        self.grad_bytes = (4 if job.parallel.reduce_dtype == "float32" else 2) * sizes.trained
        self.forwards = 2 if job.train.activation_checkpointing else 1
        self.depths = blocks_per_stage(sizes.depth, layout.pp * job.parallel.stages_per_rank())
        self.ends = sizes.embedding / layout.tp * (2 if layout.pp == 1 else 1)
        """The parameters of a rank's embedding and head."""

    def peak(self) -> float:
        """The most bytes that any rank holds."""
        return max(self._peak_of(rank) for rank in range(self.layout.pp))

    def figures(self) -> Figures:
        """The flops and the traffic of the busiest rank."""
        layout, sizes, tokens = self.layout, self.sizes, self.tokens * self.count
        passes = self.forwards + 2
        attention = 2 * sizes.width * self.job.data.sequence_length
        block = tokens * passes * (sizes.active * self.weight_bytes + attention)
        loads = [sum(self.depths[rank :: layout.pp]) for rank in range(layout.pp)]
        flops = max(max(loads) * block, loads[-1] * block + 6 * tokens * sizes.embedding)
        figures: Figures = Counter({("flops", "high precision"): round(flops)})
        for kind, size, stride, given in self._traffic(max(loads)):
            if size > 1:
                collective = Collective(kind, tuple(range(0, size * stride, stride)))
                figures["calls", collective] = 1
                figures["bytes", collective] += round(given)
        return figures

    def _traffic(self, depth: int) -> list[tuple[str, int, int, float]]:
        """Each kind of collective, the size and the stride of its group, and a rank's bytes."""
        layout, sizes, once = self.layout, self.sizes, self.job.parallel.syncs_once()
        streams = self.stream * self.count * depth * (self.forwards + 1)
        heads = 2 + 2 * max(sizes.key_value_width / sizes.width, layout.cp * layout.tp / 128)
        stage = layout.fsdp * layout.tp
        traffic = [
            ("all_gather", layout.tp, 1, streams * self.weight_bytes),
            ("reduce_scatter", layout.tp, 1, streams * 2 * layout.tp),
            ("all_to_all", layout.cp, layout.tp, streams * heads),
            ("all_to_all", layout.ep, 1, streams * sizes.chosen * (1 + self.weight_bytes / 2)),
            ("send", layout.pp, layout.world_size // layout.pp, self.stream * self._messages()),
        ]
        for held, shards in self._held(depth):
            gathered = held / shards * self.weight_bytes * (1 if once else 2 * self.count)
            reduced = held * self.grad_bytes * (1 if once else self.count)
            traffic += [
                ("all_gather", shards, stage // shards, gathered),
                ("reduce_scatter", shards, stage // shards, reduced),
                ("all_reduce", layout.dp_replicate, stage, held / shards * self.grad_bytes),
            ]
        return traffic

    def _messages(self) -> int:
        return 2 * self.job.parallel.stages_per_rank() * self.count

    def _held(self, depth: int) -> list[tuple[float, int]]:
        """A rank's dense and its expert parameters once gathered, each with its FSDP shards."""
        layout, sizes = self.layout, self.sizes
        shards = layout.efsdp if layout.ep > 1 else layout.fsdp
        dense = depth * sizes.dense / layout.tp + self.ends
        return [(dense, layout.fsdp), (depth * sizes.experts / layout.ep, shards)]

    def _peak_of(self, rank: int) -> float:
        parallel, sizes, depths = self.job.parallel, self.sizes, self.depths[rank :: self.layout.pp]
        state = sum(held / shards for held, shards in self._held(sum(depths)))
        whole = sum(held for held, _ in self._held(sum(depths) if parallel.syncs_once() else 1))
        weights = state * (4 + 12 * sizes.trained) + whole * (self.weight_bytes + self.grad_bytes)
        block = self.tokens * sizes.features * _BYTES_PER_FEATURE
        block /= 2 if self.job.float8.fuse and self.job.float8.recipe != "none" else 1
        kept = self.stream if self.forwards > 1 else block
        waiting = in_flight(parallel, rank, self.count)
        activations = kept * sum(d * n for d, n in zip(depths, waiting, strict=True))
        if self.layout.pp > 1:
            activations += self.stream * messages_held(parallel, rank, self.count)
        logits = 10 * CHUNK_TOKENS * sizes.embedding / sizes.width / self.layout.tp
        return weights + activations + max(block, logits)
