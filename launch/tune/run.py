"""Loads a job's model on all ranks, ranks its layers, and measures the choices near the budget."""

import bisect
import math
from collections.abc import Sequence

from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fp8dist.launch.data import corpus
from fp8dist.launch.data.batches import Batches
from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.disk import replace_text
from fp8dist.launch.job.schema import Lora, Parallel
from fp8dist.launch.model import fetching
from fp8dist.launch.model.build import check_fit, constructor
from fp8dist.launch.model.modules import blocks, experts_per_token
from fp8dist.launch.model.parallelize import checkpoint_if_asked, compute_dtype
from fp8dist.launch.tune import results
from fp8dist.launch.tune.harm import Gap, HarmMeter
from fp8dist.launch.tune.ranking import Ranking, matmul_work
from fp8dist.launch.tune.settings import DEFAULT_SHARE, Settings
from fp8dist.launch.tune.tail import Opened, open_tail

_PLOTTED_SHARES = (0, 5, 10, 20, 30, 50)


def tune(settings: Settings, job: Job, world: World) -> bool:
    """Writes the tuned recipe and its plot, and prints the figures behind them."""
    with world.together():
        settings.check(job)
        if world.rank == 0:
            settings.out.parent.mkdir(parents=True, exist_ok=True)
    job = _for_tuning(job, max(settings.sequences, world.size))
    opened, meter, batches = _load(job, world)
    world.say(
        f"Ranking {len(meter.layers)} layers on {job.train.global_batch_size} sequences, "
        f"and measuring on {batches.held_out} others."
    )
    harms = meter.harms(batches.training(1))
    if broken := next((name for name, harm in harms.items() if not math.isfinite(harm)), None):
        raise JobError(f"The output or the gradient of {broken} is not finite. Check the weights.")
    top_k = experts_per_token(meter.model)
    work = {name: matmul_work(layer, top_k) for name, layer in meter.layers.items()}
    ranking = Ranking(harms, work, singly=settings.singly)
    tail = None
    if layers := opened.tail:
        share = 100 * sum(work[name] for name in layers) / sum(work.values())
        predicted = ranking.predicted[0] - sum(harms[name] for name in layers)
        (gap,) = meter.gaps(batches.validation(), [layers])
        tail = results.Row(share, len(layers), predicted, gap)
    usual = DEFAULT_SHARE if tail is None else tail.share
    chosen, gaps = _choose(settings, ranking, meter, batches, usual)
    with world.together():
        if batches.failure:
            raise batches.failure
    world.say(results.table(ranking, gaps, chosen, tail))
    if chosen == len(ranking.units):
        raise JobError(f"No layer can be converted within a gap of {settings.gap}%. Raise --gap.")
    with world.together():
        if world.rank == 0:
            results.plot(settings.plot, ranking, gaps, chosen, tail)
            text = results.recipe_text(opened.config, ranking.left_out(chosen))
            replace_text(settings.out, text)
    world.say(f"\nWrote {settings.plot}, and the recipe: train with float8.recipe={settings.out}")
    return True


def _for_tuning(job: Job, sequences: int) -> Job:
    """The job's base model and recipe under FSDP alone, since the harm is one device's."""
    job = job.model_copy(deep=True)
    job.lora, job.parallel = Lora(), Parallel(timeout=job.parallel.timeout)
    job.float8.fuse, job.train.global_batch_size = False, sequences
    return job


def _load(job: Job, world: World) -> tuple[Opened, HarmMeter, Batches]:
    mesh = world.mesh(job)
    fetching.fetch_config(job, world)
    with world.together():
        construct = constructor(job)
        opened = open_tail(job, construct)
        meter = HarmMeter(opened.model)
    data = world.from_rank_0(lambda: corpus.prepare(job, corpus.load_tokenizer(job)))
    with world.together():
        batches = Batches(job, data, mesh)
        if not batches.held_out:
            raise job.error("validation.sequences", "is 0, but tuning measures on held-out text.")
        check_fit(job, meter.model, data.top_token)
    policy = MixedPrecisionPolicy(compute_dtype(job, mesh.device_type))
    for block in blocks(meter.model):
        checkpoint_if_asked(job, block)
        fully_shard(block, mesh=mesh.fsdp, mp_policy=policy)
    fully_shard(meter.model, mesh=mesh.fsdp, mp_policy=policy)
    fetching.load_weights(job, world, meter.model, construct)
    return opened, meter, batches


def _choose(
    settings: Settings, ranking: Ranking, meter: HarmMeter, batches: Batches, usual: float
) -> tuple[int, dict[int, Gap]]:
    """The count of units that the budget calls for, and all that were measured on the way.

    Without a budget, the share is the `usual` one.
    """
    gaps: dict[int, Gap] = {}

    def measure(counts: Sequence[int]) -> None:
        if new := sorted(set(counts) - gaps.keys()):
            found = meter.gaps(batches.validation(), [ranking.left_out(count) for count in new])
            gaps.update(zip(new, found, strict=True))

    plotted = [ranking.count_within(share) for share in _PLOTTED_SHARES]
    if (budget := settings.gap) is None:
        chosen = ranking.count_within(usual if settings.share is None else settings.share)
        measure([*plotted, chosen])
        return chosen, gaps

    def meets_budget(count: int) -> bool:
        measure([count])
        return gaps[count].percent(gaps[count].kl) <= budget

    measure(plotted)
    # A search by measurement, since the prediction leaves out how the layers' errors combine.
    enough = min(filter(meets_budget, plotted), default=len(ranking.units))
    first = max((count + 1 for count in plotted if count < enough), default=0)
    return bisect.bisect_left(range(enough), True, first, key=meets_budget), gaps
