import pytest

from tests.helpers import run_python

USE_EVERY_BLOCK = """
import torch, safeops
x = torch.ones(1, 2, 1, 4)
assert safeops.linear_attention(x, x, x, scale=1.0)[0][0, :, 0, 0].tolist() == [4, 8]
assert torch.equal(safeops.KVCache(1, 2, 1, 4)(x, x, x, torch.arange(2)), x)
assert safeops.segment_fsm(torch.tensor([1, 3]), 1, 2, 3).states.tolist() == [1, 2]
"""
PRINT_ERRORS = """
for call in (lambda: safeops.linear_attention(x, x, x, backend="triton"),
             lambda: safeops.hf.Decoder(torch.nn.Linear(1, 1), 1, 1)):
    try:
        call()
    except Exception as error:
        print(error)
"""


def test_import_loads_nothing_heavy_and_starts_no_cuda_context():
    loaded = run_python(
        "-c",
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import safeops\n"
        "assert not torch.cuda.is_initialized()\n"
        "print(*set(sys.modules) - before)",
    ).split()
    assert "safeops" in loaded
    assert not {"triton", "transformers", "matplotlib", "rich", "torch._dynamo"} & set(loaded)


@pytest.mark.thorough
def test_eager_linear_attention_doesnt_wait_for_dynamo_to_load():
    script = (
        "import sys, torch, safeops\n"
        "x = torch.ones(1, 2, 1, 4, requires_grad=True)\n"
        "safeops.linear_attention(x, x, x)[0].sum().backward()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert run_python("-c", script).strip() == "False"


def test_it_works_without_triton_and_transformers():
    hide = "import sys; sys.modules.update(triton=None, transformers=None)"
    errors = run_python("-c", hide + USE_EVERY_BLOCK + PRINT_ERRORS)
    assert "Triton is not installed" in errors
    assert "[hf] extra" in errors


@pytest.mark.thorough
def test_the_triton_backend_never_falls_back():
    assert "backend='triton' can't run this call" in run_python(
        "-c", USE_EVERY_BLOCK + PRINT_ERRORS
    )
