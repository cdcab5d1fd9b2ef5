"""Without a GPU, the tests run the Triton kernels through Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

collect_ignore = ["tests/kernels/compile_offline.py"]  # a script, and it needs Triton


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def like_cuda(monkeypatch):
    """Take the GPU's paths on any device: no index is read on the host."""
    monkeypatch.setattr("safeops.cache.ops.raises_at_once", lambda device: False)
