"""Every kernel compiles for GPUs that need not be here."""

import json

import pytest

from tests.helpers import needs_triton, run_python


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    "block", ["linear", "channel", "layer", "cache", "fsm", "sampling", "projection", "loops"]
)
@pytest.mark.parametrize("capability", [80, 89, 90, 100], ids="sm_{}".format)
def test_tiles_compile_and_fit_in_shared_memory(capability, block):
    """sm_89 has the least shared memory of the GPUs that use the small tiles."""
    from safeops_kernels.delta import hopper

    report = json.loads(run_python("-m", "tests.kernels.compile_offline", str(capability), block))
    assert report["missed"] == report["miscompiled"] == []
    assert [(name, used) for name, used in report["used"] if used > report["limit"]] == []
    assert all(report["prefetching"])
    on_hopper = capability == 90 and hopper.triton_is_known()
    uses_gluon = any(name.endswith("_hopper") for name, _ in report["used"])
    assert uses_gluon == (block in ("linear", "channel") and on_hopper)
    assert not report["fuses_scores"], "very large scores would overflow"
