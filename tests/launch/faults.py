"""The toy model, with accidents that $FAULTS schedules, such as `kill:3 kill_in_save:6`.

Each happens once, on the last rank, and leaves a file of its name in the working directory.
"""

import os
import signal
import time
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from toy import Toy

from fp8dist.launch.data.batches import Batches

step = 0
training, write_data = Batches.training, dcp.FileSystemWriter.write_data


def is_due(kind):
    name = f"{kind}:{step}"
    if name not in os.environ["FAULTS"].split() or dist.get_rank() != dist.get_world_size() - 1:
        return False
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first


def counting(self, number):
    global step
    step = number
    return training(self, number)


def dying(*args):
    written = write_data(*args)
    if is_due("kill_in_save"):
        os.kill(os.getpid(), signal.SIGKILL)
    return written


def in_backward(*_):
    if is_due("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_due("pause"):  # until the test removes the file
        while Path(f"pause:{step}").exists():
            time.sleep(0.05)


def model(**config):
    Batches.training, dcp.FileSystemWriter.write_data = counting, dying
    toy = Toy(**config)
    toy.blocks[0].norm.register_full_backward_hook(in_backward)
    return toy
