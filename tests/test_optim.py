"""Float8AdamW follows AdamW, and gives the same bits under every layout and after a resume."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fp8dist import Float8AdamW
from tests import ranks
from tests.helpers import full, relative_error


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(kind, gradient, steps, shape=(64, 64), **settings):
    """How far a weight moves, and in its last step."""
    weight = nn.Parameter(torch.zeros(shape))
    optimizer = kind([weight], **settings)
    for step in range(steps):
        weight.grad, before = gradient(step), weight.detach().clone()
        optimizer.step()
    return weight.detach(), weight.detach() - before


def test_it_follows_adamw_whatever_the_size_of_the_gradients():
    sizes = torch.logspace(-12, 6, 64)[:, None] * torch.logspace(-2, 0, 64)

    def gradient(step):
        return (noise((64, 64), step) + 0.5) * sizes

    found, expected = (
        moved(kind, gradient, 30, lr=0.01, weight_decay=3)[0]
        for kind in (Float8AdamW, torch.optim.AdamW)
    )
    assert max(map(relative_error, found, expected)) < 0.12  # in each row
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.01)


def root_after_a_spike(kind):
    """Against AdamW's. It should shrink by 0.05% a step, and two codes lie 6% or more apart."""

    def gradient(step):
        return (1 + noise((64, 64), 0).abs()) * (1000 if step == 0 else 1)

    found, expected = (moved(k, gradient, 500)[1] for k in (kind, torch.optim.AdamW))
    return (expected / found).mean().item()


def test_a_slow_second_moment_does_not_stall():
    assert root_after_a_spike(Float8AdamW) == pytest.approx(1, abs=0.02)  # stalled: 1.28


def test_a_tiny_gradient_beside_a_huge_one_takes_no_huge_step():
    def gradient(step):
        grad = torch.full((64, 64), 1e-7 if step < 2 else 0.0)
        grad[:, ::32] = (-0.9) ** step if step < 2 else 0.0  # its first moment cancels out
        return grad

    _, last = moved(Float8AdamW, gradient, 3, lr=1, eps=1e-16)
    assert last.abs().max() < 1


def test_small_parameters_and_chosen_groups_are_adamws_own():
    shapes = [(8192,), (63, 64), (1024, 8), (8, 8, 8, 16), (), (64, 64)]
    ours, theirs = ([nn.Parameter(noise(shape, 0)) for shape in shapes] for _ in range(2))
    groups = [{"params": ours[:-1]}, {"params": ours[-1:], "state_dtype": "float32"}]
    for optimizer, weights in ((Float8AdamW(groups), ours), (torch.optim.AdamW(theirs), theirs)):
        for step in range(3):
            for weight in weights:
                weight.grad = noise(weight.shape, step)
            optimizer.step()
    assert all(map(torch.equal, ours, theirs))


class Weights(nn.Module):
    """Ragged blocks, a stack of experts, fewer rows than ranks, and a vector."""

    SHAPES = ((41, 256), (90, 150), (5, 22, 72), (1, 4100), (50,))

    def __init__(self, place=lambda weight: weight):
        super().__init__()
        self.weights = nn.ParameterList(place(noise(shape, 0)) for shape in self.SHAPES)


def train(model, optimizer, steps):
    for step in steps:
        for weight in model.parameters():
            grad = noise(weight.shape, step) * (3 * noise(weight.shape, 99)).exp()
            if isinstance(weight, DTensor):
                layout = (weight.device_mesh, weight.placements)
                grad = distribute_tensor(grad, *layout, src_data_rank=None)
            weight.grad = grad
        optimizer.step()
    optimizer.zero_grad()
    states = (optimizer.state[weight] for weight in model.parameters())
    return [full(x) for x in (*model.parameters(), *(s[k] for s in states for k in sorted(s)))]


def on_one_device(steps):
    model = Weights()
    return train(model, Float8AdamW(model.parameters()), range(steps))


def test_the_state_takes_two_bytes_and_resumes_bit_for_bit():
    model, file = Weights(), io.BytesIO()
    optimizer = Float8AdamW(model.parameters())
    train(model, optimizer, range(2))
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    model = copy.deepcopy(model)
    optimizer = Float8AdamW(model.parameters(), lr=5)
    optimizer.load_state_dict(torch.load(file))
    assert all(map(torch.equal, train(model, optimizer, range(2, 4)), on_one_device(4)))
    weight = model.weights[0]
    assert sum(x.nbytes for x in optimizer.state[weight].values()) < 2.07 * weight.numel()


def sharded(dp, tp, dim):
    """Tensor parallelism along `dim`, and FSDP around it."""
    mesh = ranks.mesh(dp=dp, tp=tp)

    def place(weight):
        placement = Shard(dim % weight.ndim) if weight.shape[dim] % 2 == 0 else Replicate()
        return distribute_tensor(weight, mesh["tp"], [placement], src_data_rank=None)

    if dp == 1:
        return Weights(place)
    model = Weights(place)
    model.forward = None
    return fully_shard(model, mesh=mesh["dp"])


@ranks.on_ranks(4)
def test_every_layout_gives_the_same_bits_and_loads_the_checkpoint_of_another(tmp_path):
    for step, layout in enumerate([(4, 1, 0), (2, 2, -1), (1, 4, -1), (2, 2, 0), (1, 4, 0)]):
        model = sharded(*layout)
        optimizer = Float8AdamW(model.parameters())
        if step:
            state = {"m": model.state_dict(), "o": get_optimizer_state_dict(model, optimizer)}
            dcp.load(state, checkpoint_id=tmp_path / str(step - 1))
            set_optimizer_state_dict(model, optimizer, state["o"])
        assert all(map(torch.equal, train(model, optimizer, [step]), on_one_device(step + 1)))
        state = {"m": model.state_dict(), "o": get_optimizer_state_dict(model, optimizer)}
        dcp.save(state, checkpoint_id=tmp_path / str(step))


@ranks.on_ranks(4)
def test_a_partial_gradient_is_summed_first():
    mesh, grad = ranks.mesh(), noise((64, 64), 0).bfloat16().float()
    weight = nn.Parameter(DTensor.from_local(torch.zeros(64, 64), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(grad / 4, mesh, [Partial()])
    Float8AdamW([weight], eps=1).step()
    assert torch.equal(weight.to_local(), moved(Float8AdamW, lambda _: grad, 1, eps=1)[0])


def test_what_cannot_work_is_refused_before_any_weight_changes():
    weight, half = nn.Parameter(torch.ones(64, 64)), nn.Parameter(torch.ones(4).bfloat16())
    weight.grad, half.grad = torch.ones_like(weight), torch.ones_like(half)
    for settings in ({"lr": -1}, {"betas": (0.9, 1)}, {"state_dtype": "int8"}, {"amsgrad": True}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Float8AdamW([{"params": [weight], **settings}])
    with pytest.raises(ValueError, match="float32 master weights"):
        Float8AdamW([weight, half]).step()
    with pytest.raises(ValueError, match="not a Float8AdamW's"):
        Float8AdamW([weight]).load_state_dict(torch.optim.AdamW([weight]).state_dict())
    assert (weight == 1).all()

    wider = nn.Parameter(torch.ones(64, 128))
    wider.grad, first, second = torch.ones(64, 128), Float8AdamW([weight]), Float8AdamW([wider])
    first.step()
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="another shape or layout"):
        second.step()
