"""`fp8dist train`: checks the job, picks the number of ranks, and becomes the torchrun agent."""

import logging
import os
import re
import signal
from collections.abc import Callable, Sequence

from fp8dist.launch.job import Exit, Job, JobError
from fp8dist.launch.job.load import load_job

_OVERRIDE = re.compile(r"[\w.]+=")
_RENDEZVOUS_FLAGS = ("--nnodes", "--rdzv", "--master", "--node", "--standalone")


def split_arguments(words: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """Sorts a command line into the job file, its overrides and torchrun's flags."""
    overrides: list[str] = []
    rest: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        # --rdzv-conf is the one flag whose value looks like an override.
        is_override = _OVERRIDE.match(word) and previous.replace("_", "-") != "--rdzv-conf"
        (overrides if is_override else rest).append(word)
    paths = [word for word in rest if word.endswith((".yaml", ".yml"))] or rest[:1]
    if not paths or paths[0].startswith("-"):
        raise JobError("Name the job file first: fp8dist train JOB.yaml [key=value ...] [flags]")
    rest.remove(paths[0])
    return paths[0], overrides, rest


def start(
    words: Sequence[str],
    worker: Sequence[str] = ("fp8dist.launch",),
    load: Callable[[str, Sequence[str]], Job] = load_job,
) -> int:
    """Runs a job under torchrun, and returns the exit code.

    `worker` is the module that each rank runs, with any arguments that come before the job's.
    """
    path, overrides, flags = split_arguments(words)
    job = load(path, overrides)

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from fp8dist.launch.distributed import signals
    from fp8dist.launch.distributed.failures import explain_signal

    # torchrun also reads each flag from a variable, such as PET_NNODES.
    preset = [f"--{name[4:].lower()}" for name in os.environ if name.startswith("PET_")]
    given = [flag.replace("_", "-") for flag in (*flags, *preset)]
    if not any(flag.startswith(_RENDEZVOUS_FLAGS) for flag in given):
        flags = ["--standalone", "--local-addr=127.0.0.1", *flags]
    args = torchrun.parse_args([*flags, "-m", *worker, path, *overrides])
    if args.training_script != worker[0]:
        raise JobError(f"'{args.training_script}' is neither key=value nor a flag of torchrun.")
    gpus = torch.cuda.device_count()
    try:
        fewest, most = torchrun.parse_min_max_nnodes(args.nnodes)
        if not any(flag.startswith("--nproc") for flag in given):
            args.nproc_per_node = str(_default_ranks(job, fewest, gpus))
        ranks = torchrun.determine_local_world_size(args.nproc_per_node)
    except (ValueError, RuntimeError) as error:
        raise JobError(f"--nnodes or --nproc-per-node: {error}") from None
    if ranks < 1 or not 1 <= fewest <= most:
        raise JobError("--nproc-per-node must be at least 1, and --nnodes N or MIN:MAX from 1.")
    if 0 < gpus < ranks:
        raise JobError(f"This node would run {ranks} ranks on {gpus} GPUs. Each needs its own.")
    if fewest == most:
        job.layout(fewest * ranks, ranks)

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # After SIGTERM the workers finish their step and save, which can outlast torchrun's 30 s.
    seconds = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", job.parallel.timeout)
    signals.give_workers_time(getattr(args, "shutdown_timeout", None) or int(seconds))
    signals.outlive_the_terminal()
    if not any(flag.startswith("--signals") for flag in given):
        args.signals_to_handle = ",".join(one.name for one in (*signals.STOPPING, signal.SIGQUIT))
    if fewest < most or (most > 1 and args.max_restarts):
        # Agents that share a store tell its address only once, so a new node would wait in vain.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        if "join_timeout" not in args.rdzv_conf:  # or it would give up while the others save
            patience = f"join_timeout={600 + int(job.parallel.timeout)}"
            args.rdzv_conf = ",".join(filter(None, [args.rdzv_conf, patience]))
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        torchrun.run(args)
    except SignalException as stop:
        has_saved = stop.sigval in signals.STOPPING and stop.sigval != signal.SIGINT
        return Exit.STOPPED if has_saved else 128 + stop.sigval
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode in set(Exit):
            return first.exitcode
        if first.exitcode < 0:
            raise JobError(f"Rank {rank} {explain_signal(first.signal_name())}") from None
        raise JobError(
            f"Rank {rank} failed, see above. Run the same command again to resume."
        ) from None
    except (RendezvousError, torch.distributed.DistError) as error:
        raise JobError(
            f"Lost contact with the other nodes at the rendezvous: {str(error).splitlines()[0]} "
            "Check that they are up and that --rdzv-endpoint can be reached."
        ) from None
    return 0


def _default_ranks(job: Job, nodes: int, gpus: int) -> int:
    """What a complete layout needs on each node, else every GPU, else two CPU ranks."""
    parallel = job.parallel
    needed = job.fewest_ranks() // max(1, nodes)
    return max(1, needed) if parallel.dp_shard else gpus or max(2, needed)
