"""Jobs with `optimizer.state_dtype: float8`."""

import shutil

import pytest
from torch.distributed.checkpoint import FileSystemReader

from fp8dist.launch.report.runs import differences, load_runs
from fp8dist.launch.run.checkpoint import checkpoints
from tests.launch import jobs
from tests.launch.jobs import TOY
from tests.launch.layouts import assert_same_steps

FLOAT8 = "optimizer.state_dtype=float8"
# Two ranks cut the rows of `down` at 80, inside a block.
SMALL = ("model.config.width=80", "model.config.depth=1", "float8.recipe=none", "train.steps=4")


def stored(run):
    return FileSystemReader(checkpoints(run)[0]).read_metadata().state_dict_metadata


def test_a_run_resumes_bit_for_bit_and_at_another_world_size(tmp_path):
    run, same, other, plain = (tmp_path / name for name in ("run", "same", "other", "plain"))
    whole = jobs.train(2, TOY, run, *SMALL, FLOAT8, "parallel.tp=2")
    assert "optimizer.blocks.0.down.weight.exp_avg_root_codes" in stored(run)
    shutil.rmtree(checkpoints(run)[0])
    for copy in (same, other):
        shutil.copytree(run, copy)
    resumed = jobs.train(2, TOY, same, *SMALL, FLOAT8, "parallel.tp=2")
    assert jobs.trajectory(resumed) == jobs.trajectory(whole)
    assert_same_steps(jobs.train(4, TOY, other, *SMALL, FLOAT8), whole)
    assert "optimizer.state_dtype" in jobs.refusal(2, TOY, run, *SMALL)

    baseline = jobs.train(2, TOY, plain, *SMALL)
    assert jobs.losses(whole) == pytest.approx(jobs.losses(baseline), rel=2e-3)
    assert not differences(*load_runs([run, plain], None)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["parallel.ep=2", "parallel.pp=2"])
def test_experts_get_float8_moments_and_their_router_does_not(layouts, tmp_path, layout):
    sizes = "model.config.hidden_size=512 model.config.intermediate_size=16"
    # At this width the usual weights and rate make two layouts drift apart, under AdamW too.
    sizes += " model.config.num_local_experts=8 model.config.initializer_range=0.02"
    sizes += " optimizer.lr=1e-4"
    records = layouts.train(4, f"{FLOAT8} {sizes} {layout}", "mixtral", tmp_path)
    assert_same_steps(records, layouts.one_rank(f"{FLOAT8} {sizes}", "mixtral"), rel=1e-3)
    assert "optimizer.model.layers.0.mlp.experts.down_proj.exp_avg_codes" in stored(tmp_path)
    assert "optimizer.model.layers.0.mlp.gate.weight.exp_avg" in stored(tmp_path)
