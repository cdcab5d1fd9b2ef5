import pytest

from tests.helpers import needs_triton


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param
