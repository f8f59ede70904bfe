"""`fp8dist export`: reads a run's checkpoint one tensor at a time, in a single process."""

import os
import signal
import sys
import threading
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fp8dist.export.folder import SHARD_BYTES, export_tensors
from fp8dist.export.serving import ExportReport
from fp8dist.export.special_tokens import stop_at
from fp8dist.launch.data.endings import stop_tokens
from fp8dist.launch.distributed import signals
from fp8dist.launch.export import for_export
from fp8dist.launch.export.adapters import export_adapter, reading_base
from fp8dist.launch.job import Exit, JobError, as_job_error, manifests, record, unpickling, warn
from fp8dist.launch.job.errors import cause
from fp8dist.launch.model import hub
from fp8dist.launch.model.build import build_model, constructor, rounding_to_nvfp4
from fp8dist.text import printable


def export_run(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "bf16",
    shard_bytes: int = SHARD_BYTES,
    for_servers: bool = True,
) -> ExportReport:
    """Exports the newest whole checkpoint of an `output_dir`, one checkpoint, or `RUN/best`.

    The other arguments are those of `fp8dist.export_model`. For a LoRA run, `format` may also be
    `adapter`. Without `for_servers`, no rows are reordered, so the run's own config fits.
    """
    folder, within, found = manifests.locate(run)
    chosen = _first_whole(folder, manifests.candidates(folder, within))
    for_export.check(folder, found)
    job = for_export.as_stored(found.job, folder)
    # Adapters merge into the unrounded weights, unless they have learned the error of four bits.
    job.lora.freeze_in_float8 = is_in_nvfp4 = rounding_to_nvfp4(job) is not None
    model = build_model(job, constructor(job))
    hub.load_generation_config(job, model)
    for_export.restore_key_names(model, folder / record.MODEL)
    shapes, reader = model.state_dict(), unpickling.Reader(chosen)

    def read(key: str) -> Tensor:
        tensor = torch.empty_like(shapes[key], device="cpu")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*single process")
            dcp.load(
                {"model": {key: tensor}},
                storage_reader=reader,
                planner=unpickling.Planner(),
                no_dist=True,
            )
        return tensor

    tokenizer = hub.load_tokenizer(job) or hub.byte_tokenizer()
    if found.has_chatted and tokenizer.chat_template:
        stop_at(model, tokenizer, stop_tokens(tokenizer))
    print(printable(f"Exporting {chosen} to {out}"), file=sys.stderr)
    if not within and chosen in (ranked := [*manifests.validation_losses(folder)])[1:]:
        better = f"{ranked[0].name} has a lower validation loss. {folder / record.BEST} names it."
        print(printable(better), file=sys.stderr)
    try:
        with as_job_error(OSError, ValueError), unwinding_on_sigterm():
            based = found._replace(job=found.job.with_own_base())
            if format.lower() == "adapter":
                if found.job._base:
                    warn(f"This adapter fits only the weights in {found.job._base}. Keep them.")
                return export_adapter(based, model, read, Path(out), tokenizer, is_in_nvfp4)
            both, carried = reading_base(based, model, read), for_export.carried(found, job, model)
            return export_tensors(
                model,
                both,
                Path(out),
                format,
                tokenizer,
                shard_bytes,
                carried,
                for_servers=for_servers,
            )
    except dcp.CheckpointException as error:
        raise JobError(f"Could not load {chosen}: {cause(error)}") from None


def unwinding_on_sigterm() -> AbstractContextManager[None]:
    """Lets a command that a scheduler stops remove its temporary folder, as after Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    return signals.handling([signal.SIGTERM] if is_main else [], lambda _: sys.exit(Exit.STOPPED))


def _first_whole(run: Path, candidates: list[Path]) -> Path:
    for folder in candidates:
        if (fault := manifests.find_fault(folder)) is None:
            return folder
        warn(f"{folder} is damaged ({fault}).")
    raise JobError(f"{run} has no whole checkpoint to export.")
