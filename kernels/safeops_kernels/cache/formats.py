"""What a cache stores beside its tokens. Every back end reads and writes these formats.

The *ledger* lets a KVCache refuse to read what a sequence didn't write. It has three records:

- A row or page counts its filled slots. A call may see only those, and a write ends them.
- A page links to the version of the page before it, and every write makes a new version. So the
  pages of a table form a chain only if they were written one after another, and not since.
- Those two can't tell a rollback from a new sequence in the same row or pages. So each slot keeps
  the *stamp* that the index gave its token, and the next index says which stamp it follows.

The *fault* is one number, `sequence * FAULT_SPAN + fault`, for the last bad index met on a GPU.
"""

from enum import IntEnum

import torch

# In fp8, each token's vector of each head has a float32 scale of its own.
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 2.0**-126  # keeps a vector of zeros from dividing by zero

RING_POSITIONS = 2**62  # a ring's positions are below it, which leaves room to add to them in int64

# The ledger is int64, with these columns for each row or page:
FILLED = 0  # how many slots, from the first, hold its sequence's history; in a ring, positions
VERSION = 1  # of a page's contents: WRITES · pages + page, at its last write. A copy takes it along
LINK = 2  # the version that the page before it had, when this one was begun
FIRST = LINK  # in a row, the position that its history starts at: 0, unless a window of 1 skipped
WRITES = 3  # how often the page has been written. A copy leaves it, so that no version recurs
STAMPS = 4  # from here, one column for each slot: the stamp of its token, or 0
ALLOCATOR_STAMPS = 2**62  # stamps from here up are a PageAllocator's

FAULT_SPAN = 16


class Fault(IntEnum):
    """The ways that an index can be bad. A sequence reports the first that applies."""

    NONE = 0
    OFFSETS = 1
    POSITION_RANGE = 2
    NOT_CONSECUTIVE = 3
    PAGE_RANGE = 4  # of a row or a page
    RING_SPAN = 5
    OVERWRITTEN = 6
    SHARED_PAGE = 7  # or row
    COPY = 8
    OUT_OF_STEP = 9  # a recurrent state's row is at another position
    UNWRITTEN = 10  # it would read what it didn't write
