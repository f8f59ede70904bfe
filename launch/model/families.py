"""The planner's way to the checks of `cp` and `pp`."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from fp8dist.launch.job import Job
from fp8dist.launch.model.chain import chain_of


def decoder_of(job: Job, model: nn.Module, key: str) -> Any:
    return chain_of(job, model) if key == "parallel.pp" else SimpleNamespace(config=model)
