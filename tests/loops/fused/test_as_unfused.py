"""What holds for the compiled loop holds when it is fused. On CUDA, these tests fuse anyway."""

import pytest

from tests.helpers import DEVICE, needs_triton
from tests.loops import test_aliasing, test_gradients, test_numbers, test_scan, test_unused_outputs

pytestmark = [
    needs_triton,
    pytest.mark.thorough,
    pytest.mark.skipif(DEVICE == "cuda", reason="they would run twice"),
    pytest.mark.usefixtures("auto_fuses"),
]

for module in test_scan, test_aliasing, test_gradients, test_numbers, test_unused_outputs:
    tests = {name: x for name, x in vars(module).items() if name.startswith("test_")}
    globals().update({name: x for name, x in tests.items() if "while_loop" not in name})
