"""The mistakes that a real GPU punishes are punished here. With CUDA, these show that it does."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rollstream.engines.local.graphs import recorder_for
from tests.standin import host_syncs

pytestmark = pytest.mark.gpu


def test_values_and_gradients_are_real(gpu):
    torch.manual_seed(0)
    given, found = torch.randn(3, 1, 2, 5, 8), []
    for device in ("cpu", gpu):
        qkv = given.to(device, copy=True).requires_grad_()
        output = scaled_dot_product_attention(*qkv, is_causal=True).tanh() @ qkv[0].mT
        output.sum().backward()
        found.append([output.detach().cpu(), qkv.grad.cpu()])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: x.gather(0, torch.tensor([0])),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
    ],
)
def test_devices_do_not_mix(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cpu"):
        mistake(torch.ones(3, device=gpu))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: torch.where(x > 0), True),
        (lambda x: x.new_tensor([1, 2]), True),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), False),
        (lambda x: torch.where(x > 0, x * torch.tensor(2.0), 0)[:2], False),
    ],
)
def test_host_syncs_are_seen(gpu, work, waits):
    x = torch.ones(3, device=gpu)
    with host_syncs() as places:
        work(x)
    assert bool(places) == waits


def test_a_graph_reads_addresses_and_runs_no_python(gpu):
    x, factor = torch.ones(3, device=gpu), [2]
    replay = recorder_for(gpu)(lambda: (x * factor[0]).cumsum(0)[1:])
    x.fill_(5)
    factor[0] = 100
    assert replay().tolist() == [20, 30]


def test_a_graph_allows_no_host_sync(gpu):
    x = torch.ones(3, device=gpu)
    with pytest.raises(RuntimeError, match="captur"):
        recorder_for(gpu)(lambda: x * x.sum().item())


def test_memory_is_counted_and_runs_out(gpu):
    before = torch.accelerator.memory_allocated()
    view = torch.ones(2**20, device=gpu)[5:]
    assert torch.accelerator.memory_allocated() - before == 2**22
    del view
    assert torch.accelerator.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.accelerator.get_memory_info()[1] + 1, dtype=torch.uint8, device=gpu)


def test_an_error_in_a_gradients_hook_reaches_the_caller(gpu):
    weight = torch.ones(3, device=gpu, requires_grad=True)
    with (
        weight.register_post_accumulate_grad_hook(lambda _: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        weight.sum().backward()
    weight.grad = None
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]
