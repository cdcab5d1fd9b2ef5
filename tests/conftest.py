import pytest
import torch

from safeops_kernels.common import hardware
from tests.helpers import DEVICE, needs_triton


@pytest.fixture(params=["torch_host", "torch_device", pytest.param("kernels", marks=needs_triton)])
def path(request):
    """The arguments that put a cache on each of the three back ends."""
    if request.param == "torch_host":
        return {"device": "cpu", "backend": "auto"}
    request.getfixturevalue("like_cuda")
    return {"device": DEVICE, "backend": "torch" if request.param == "torch_device" else "triton"}


@pytest.fixture(params=["large", "small"])
def play_gpu(request, monkeypatch):
    """Call it with a number of multiprocessors, to pick tiles as such a GPU would."""
    gpu = hardware.describe(torch.empty(0, device=DEVICE).device)
    if request.param == "small":
        gpu = gpu._replace(shared_memory=99 * 1024, generation=8)
    elif not gpu.fits_large_tiles:
        pytest.skip("this GPU uses the small tiles")
    return lambda count: monkeypatch.setattr(
        hardware, "describe", lambda device: gpu._replace(multiprocessors=count)
    )
