"""The flash kernel and FlexAttention, as a job calls them, against attention by its definition."""

import itertools
from unittest import mock

import pytest
import torch

from fp8dist.launch.attention import flash, flex, kernels
from fp8dist.launch.attention.reach import Documents, Reach

DOCUMENTS, LENGTH = (1, 130, 169, 300), 300
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def by_definition(query, key, value, window, scale, cap=None, sinks=None):
    """Each document alone, in float64."""
    query, key, value = (x.double().transpose(0, 1).flatten(1, 2) for x in (query, key, value))
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    outputs = []
    for q, k, v in zip(*(x.split(DOCUMENTS, 1) for x in (query, key, value)), strict=True):
        scores = q @ k.mT * scale
        scores = scores if cap is None else cap * torch.tanh(scores / cap)
        weights = scores.exp().tril().triu(1 - (window or LENGTH))
        total = weights.sum(-1, keepdim=True)
        outputs.append(
            weights @ v / (total if sinks is None else total + sinks.exp()[:, None, None])
        )
    return torch.cat(outputs, 1).unflatten(1, (-1, LENGTH)).transpose(0, 1)


def operands(device, dtype, widths=(32, 32), sinks=False):
    shapes = [(2, 4, LENGTH, widths[0]), (2, 2, LENGTH, widths[0]), (2, 2, LENGTH, widths[1])]
    shapes += [(4,)] * sinks
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def assert_alike(ours, expected, inputs):
    grad = torch.randn_like(ours)
    pairs = [(ours, expected)]
    if any(x.requires_grad for x in inputs):
        grads = (torch.autograd.grad(y, inputs, grad.to(y.dtype)) for y in (ours, expected))
        pairs += zip(*grads, strict=True)
    for found, right in pairs:
        # One key too many in a window of 7 is an error of tens of percent.
        assert (found - right).norm() < (0.02 if ours.itemsize == 2 else 1e-4) * right.norm()


def _weights(query, key, bounds, window_left, scale):
    """The scores that FlashAttention 2 documents for a causal call, by (head, query, key)."""
    assert query.shape[-1] == key.shape[-1] and query.shape[-1] % 8 == 0  # noqa: PT018
    at = torch.arange(len(query))
    document, back = torch.bucketize(at, bounds, right=True), at[:, None] - at
    sees = (document[:, None] == document) & (back >= 0) & (back <= (window_left or len(at)))
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (torch.einsum("qhw,khw->hqk", query, key) * scale).where(sees, -torch.inf)


def _forward(query, key, value, bounds, _, longest, *flags, scale, window_size_left=None, **__):
    assert longest >= bounds.diff().max() and flags[1:] == (0.0, True, False)  # noqa: PT018
    scores = _weights(query, key, bounds, window_size_left, scale)
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    output = torch.einsum("hqk,khw->qhw", scores.softmax(-1), value).contiguous()
    seed = torch.zeros(2, dtype=torch.uint64)
    return output, scores.logsumexp(-1), seed, seed.clone(), torch.empty(0)


def _backward(grad, query, key, value, output, total, bounds, *_, scale, **window):
    """As the kernel has it: from the output and the log-sum-exp that it is given."""
    scores = _weights(query, key, bounds, window.get("window_size_left"), scale)
    shares, heads = (scores - total[..., None]).exp(), key.shape[1]
    key, value = (x.repeat_interleave(query.shape[1] // heads, 1) for x in (key, value))
    along = torch.einsum("qhw,khw->hqk", grad, value) - (grad * output).sum(-1).t()[..., None]
    for_scores = shares * along * scale
    for_key = torch.einsum("hqk,qhw->khw", for_scores, query)
    for_value = torch.einsum("hqk,qhw->khw", shares, grad)
    return (
        torch.einsum("hqk,khw->qhw", for_scores, key).contiguous(),
        *(x.unflatten(1, (heads, -1)).sum(2).contiguous() for x in (for_key, for_value)),
    )


@pytest.fixture
def flash_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


@pytest.mark.usefixtures("flash_on_the_cpu")
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize(
    ("window", "widths", "sinks", "compiled"),
    [
        (None, (32, 32), False, False),
        (7, (20, 20), True, False),
        (None, (48, 32), True, False),  # as in DeepSeek's attention
        (7, (32, 32), True, True),
    ],
)
def test_flash(device, window, widths, sinks, compiled):
    inputs = operands(device, torch.float32 if device == "cpu" else torch.bfloat16, widths, sinks)
    reach, sinks = (
        Reach.of(Documents.of(DOCUMENTS, device), LENGTH, window),
        inputs[3] if sinks else None,
    )
    backend = "aot_eager" if device == "cpu" else "inductor"
    attend = torch.compile(flash.attend, backend=backend, fullgraph=True, disable=not compiled)
    ours = attend(*inputs[:3], reach, scale=0.2, dropout=0.0, sinks=sinks)
    assert_alike(ours, by_definition(*inputs[:3], window, 0.2, sinks=sinks), inputs)


@pytest.mark.usefixtures("flash_on_the_cpu")
def test_other_documents_need_no_other_graph():
    graphs, inputs = [], operands("cpu", torch.float32)
    attend = torch.compile(flash.attend, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.compiler.reset()
    for documents in (DOCUMENTS, (300, 300), (100,) * 6):
        attend(
            *inputs,
            Reach.of(Documents.of(documents, "cpu"), LENGTH, None),
            scale=1.0,
            dropout=0.0,
            sinks=None,
        )
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (7, True)])
def test_flex(device, window, sinks):
    """On a CPU it has no backward, and is not compiled."""
    inputs = operands(device, torch.float32 if device == "cpu" else torch.bfloat16, sinks=sinks)
    inputs = [x.requires_grad_(device != "cpu") for x in inputs]
    reach, sinks = (
        Reach.of(Documents.of(DOCUMENTS, device), LENGTH, window),
        inputs[3] if sinks else None,
    )
    compiled = (lambda: flex._attend) if device == "cpu" else flex._compiled
    with mock.patch.object(flex, "_compiled", compiled):
        ours = flex.attend(*inputs[:3], reach, scale=0.2, cap=0.5, sinks=sinks)
    assert_alike(ours, by_definition(*inputs[:3], window, 0.2, 0.5, sinks), inputs)


@pytest.mark.parametrize(
    ("documents", "window"),
    list(itertools.product([(700, 700), (127, 1, 129, 443, 256, 444)], [None, 1, 128, 300])),
)
def test_flex_visits_exactly_the_blocks_that_hold_a_score(documents, window):
    reach = Reach.of(Documents.of(documents, "cpu"), 700, window)
    blocks = torch.nn.functional.pad(reach.mask(), (0, 68, 0, 68)).view(2, 1, 6, 128, 6, 128)
    beyond = (torch.arange(768) >= 700).view(6, 128, 1, 1)
    mask = flex.block_mask(reach.first)
    assert torch.equal(mask.to_dense().bool(), blocks.any(5).any(3))
    whole = type(mask).from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices).to_dense()
    assert torch.equal(whole.bool(), (blocks | beyond).all(5).all(3))
    # Backward goes by columns. PyTorch's own tables for that must list the same blocks.
    theirs = type(mask).from_kv_blocks(*mask.as_tuple()[2:6], seq_lengths=mask.seq_lengths)
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):
        torch.testing.assert_close(getattr(mask, name), getattr(theirs, name), check_stride=True)
    torch.library.opcheck(flex._tables, (reach.first,), test_utils=["test_faketensor"])


@pytest.mark.parametrize(("cap", "sinks"), [(None, False), (0.5, False), (None, True)])
def test_the_reference(cap, sinks):
    inputs = operands("cpu", torch.float32, sinks=sinks)
    reach, sinks = Reach.of(Documents.of(DOCUMENTS, "cpu"), LENGTH, 7), inputs[3] if sinks else None
    ours = kernels.attend(*inputs[:3], reach, scale=0.2, cap=cap, sinks=sinks)
    assert_alike(ours, by_definition(*inputs[:3], 7, 0.2, cap, sinks), inputs)
