import pytest

from tests.helpers import DEVICE, needs_triton


@pytest.fixture(params=["sliced", "masked", pytest.param("kernels", marks=needs_triton)])
def path(request):
    """The arguments that put a cache on each of the three paths."""
    if request.param == "sliced":
        return {"device": "cpu", "backend": "auto"}
    request.getfixturevalue("like_cuda")
    return {"device": DEVICE, "backend": "torch" if request.param == "masked" else "triton"}
