"""How a cache kernel reports a bad index: it stores `sequence * FAULT_SPAN + fault`."""

from enum import IntEnum

FAULT_SPAN = 8


class Fault(IntEnum):
    """The ways that a sequence's index can be bad. The first that applies is reported."""

    NONE = 0
    POSITION_RANGE = 1
    NOT_CONSECUTIVE = 2
    ROW_RANGE = 3
    SHARED_ROW = 4
