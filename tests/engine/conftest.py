"""Fixtures that take the engine down a GPU's paths on any device."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

from safeops.engine import graphs
from safeops_kernels.common.launch import entry_point
from tests.helpers import DEVICE

SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


class OpGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats a call's operations on the same memory, without its Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in SYNCS, f"{op} would end a capture"
        results = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, tree_leaves(results)))
        return results

    def noting_kernels(self):
        """The sampler launches its kernels outside any op."""
        launch = entry_point._launch

        def note(*args, **kwargs):
            if _get_current_dispatch_mode() is self:  # It isn't, inside an op.
                self.calls.append((launch, args, kwargs, [None]))
            with _disable_current_modes():
                launch(*args, **kwargs)

        return mock.patch.object(entry_point, "_launch", note)

    def replay(self):
        for op, args, kwargs, targets in self.calls:
            with torch.autocast(DEVICE, enabled=False):
                results = tree_leaves(op(*args, **kwargs))
            for target, result in zip(targets, results, strict=True):
                if target is not result:
                    target.copy_(result)


@pytest.fixture(autouse=True)
def _stock_hybrids(without_fla):
    pass


@pytest.fixture
def runs_ahead(monkeypatch):
    """Each step is scheduled before the tokens of the one before it have arrived."""
    monkeypatch.setattr("safeops.engine.call.runs_ahead", lambda runner: True)


@pytest.fixture
def recordings(monkeypatch, runs_ahead):
    """With `compile=True`, steps are recorded but not compiled. It lists the recordings."""
    made, cuda_capturer = [], graphs.capturer

    def capture_ops(call):
        call()
        with OpGraph() as graph, graph.noting_kernels():
            outputs = call()
        return graph.replay, outputs

    def capturer(device):
        capture = cuda_capturer(device) or capture_ops
        return lambda call: (made.append(None), capture(call))[1]

    monkeypatch.setattr(graphs, "capturer", capturer)
    monkeypatch.setattr(graphs, "compile_model", lambda model, **_: model.hidden_states)
    monkeypatch.setattr("safeops.sampling.torch_sample._sorts_all", lambda logits: True)
    return made
