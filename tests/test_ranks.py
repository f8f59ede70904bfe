"""The pools of ranks that the other tests share."""

import functools
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests import ranks

TIMEOUT = 2 * ranks.IDLE_SECONDS


@functools.cache
def group():
    return dist.new_group(timeout=timedelta(seconds=TIMEOUT))


def add_up(group):
    dist.all_reduce(total := torch.ones(1), group=group)
    return total.item()


def leave_rank_0_waiting():
    threading.Timer(0.7 * dist.get_rank(), add_up, [group()]).start()
    time.sleep(0.2)


@pytest.mark.exhaustive
def test_a_collective_that_outlasts_its_call_leaves_the_group_whole():
    ranks.run(2, leave_rank_0_waiting)
    time.sleep(TIMEOUT + 1)
    assert ranks.run(2, lambda: add_up(group())) == [2, 2]
