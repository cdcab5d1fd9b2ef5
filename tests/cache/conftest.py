import pytest

from safeops.cache import ops
from tests.helpers import DEVICE, needs_triton


@pytest.fixture
def like_cuda(monkeypatch):
    """Take the GPU's paths on any device: no index is read on the host."""
    monkeypatch.setattr(ops, "raises_at_once", lambda device: False)


@pytest.fixture(params=["sliced", "masked", pytest.param("kernels", marks=needs_triton)])
def path(request):
    """The arguments that put a cache on each of the three paths."""
    if request.param == "sliced":
        return {"device": "cpu", "backend": "auto"}
    request.getfixturevalue("like_cuda")
    return {"device": DEVICE, "backend": "torch" if request.param == "masked" else "triton"}
