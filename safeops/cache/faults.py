"""A bad index, in words."""

from torch import Tensor

from safeops_kernels.faults import Fault


def explain(fault: Fault, sequence: int, keys: Tensor, found: str = "") -> str:
    """What was expected of the sequence, what came (if known), and what to do."""
    rows, max_length = keys.shape[:2]
    expected, remedy = {
        Fault.POSITION_RANGE: (
            f"positions below max_length={max_length}",
            "Stop the sequence earlier, or make a longer cache.",
        ),
        Fault.NOT_CONSECUTIVE: (
            "consecutive positions",
            "Put padding (negative positions) only before or after them.",
        ),
        Fault.ROW_RANGE: (
            f"a row from 0 to {rows - 1}",
            "Pick such a row, or make the cache with a larger batch_size.",
        ),
        Fault.SHARED_ROW: (
            "a row of its own",
            "Give an idle sequence negative positions.",
        ),
    }[fault]
    return f"sequence {sequence} needed {expected}{found and f', got {found}'}. {remedy}"
