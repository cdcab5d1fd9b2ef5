"""How a cache kernel reports a bad index: it stores `sequence * FAULT_SPAN + fault`."""

from enum import IntEnum

FAULT_SPAN = 16


class Fault(IntEnum):
    """The ways that an index can be bad. A sequence reports the first that applies."""

    NONE = 0
    OFFSETS = 1
    POSITION_RANGE = 2
    NOT_CONSECUTIVE = 3
    HOME_RANGE = 4  # of a row or a page
    RING_SPAN = 5
    OVERWRITTEN = 6
    SHARED_HOME = 7
    COPY = 8
    OUT_OF_STEP = 9  # a recurrent state's row is at another position
    UNWRITTEN = 10  # it would read what it didn't write
