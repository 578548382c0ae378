"""What a capture that fails, or a graph that ends, leaves of the others."""

import gc

import pytest
import torch

from rollstream.engines.local.graphs import recorder_for
from rollstream.model.device import give_back

pytestmark = pytest.mark.gpu


def test_a_graph_outlasts_one_that_is_dropped_and_captures_that_fail(gpu):
    record, x = recorder_for(gpu), torch.ones(64, 64, device=gpu)

    def out_of_memory():
        if torch.get_device_module(gpu.type).is_current_stream_capturing():
            raise torch.OutOfMemoryError("in the capture")
        return x @ x

    first = record(lambda: x @ x)
    record(lambda: x @ x)
    for step in (out_of_memory, lambda: x * x.sum().item()):
        with pytest.raises(RuntimeError, match="captur"):
            record(step)
        assert torch.rand(1, device=gpu).item() < 1
    gc.collect()
    give_back(gpu)
    last = record(lambda: x @ x + 1)
    x.fill_(2)
    assert (first()[0, 0].item(), last()[0, 0].item()) == (256, 257)


def test_memory_is_given_back_after_a_capture_that_a_host_sync_broke(gpu):
    x = torch.ones(3, device=gpu)
    with pytest.raises(RuntimeError, match="captur"):
        recorder_for(gpu)(lambda: x * x.sum().item())
    give_back(gpu)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_reserved()
    torch.empty(2**25, device=gpu)
    give_back(gpu)
    assert torch.accelerator.memory_reserved() <= before
