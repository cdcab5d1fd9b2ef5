"""Turns a fault code into an IndexError that says what was expected, and what to do."""

from safeops_kernels.args import Pool
from safeops_kernels.cache.formats import FAULT_SPAN, Fault


def _explain(fault: Fault, sequence: int, pool: Pool, paged: bool, found: str = "") -> str:
    """What was expected, what came (if known), and what to do."""
    last, slots = pool.num_pages - 1, pool.page_size
    remedies = {
        Fault.OFFSETS: (
            "offsets that start at 0, never fall, and end within the tokens",
            "Pass the running sum of the sequences' lengths, with a 0 in front.",
        ),
        Fault.POSITION_RANGE: (
            f"positions below {'2**62' if pool.held is not None else f'max_length={slots}'}",
            "Stop the sequence earlier, or make a longer cache.",
        ),
        Fault.NOT_CONSECUTIVE: (
            "consecutive positions",
            "Put padding (negative positions) only before or after them.",
        ),
        Fault.PAGE_RANGE: (
            f"a row from 0 to {last}",
            "Pick such a row, or make the cache with a larger batch_size.",
        ),
        Fault.RING_SPAN: (
            f"at most max_length - window + 1 = {pool.ring_slack} tokens a call",
            "Feed it in pieces, or make a longer ring.",
        ),
        Fault.OVERWRITTEN: (
            "its window's positions to be in the ring, but one was overwritten or never written",
            "Roll back less far, start again at 0, or make a longer ring.",
        ),
        Fault.SHARED_PAGE: ("a row of its own", "Give an idle sequence negative positions."),
        Fault.OUT_OF_STEP: (
            "to start at 0 or at its row's next position",
            "A state can't go back or skip: restore a copy of the row, or start again at 0.",
        ),
        Fault.UNWRITTEN: (
            "to have written every position that it sees",
            "Number its tokens from 0, without a gap. With a PageAllocator, truncate it to the "
            "length that it had before a step that failed, and fork it only after its step has "
            "run, with every cache.",
        ),
        Fault.COPY: (
            f"sources and distinct targets from 0 to {last}",
            "To leave one as it is, leave it out or copy it onto itself.",
        ),
    }
    if paged:
        remedies |= {
            Fault.POSITION_RANGE: (
                f"positions below page_table's width times page_size={slots}",
                "Stop the sequence earlier, or use a larger max_length.",
            ),
            Fault.PAGE_RANGE: (
                f"a page from 0 to {last} for each position that it sees",
                "Reserve its pages first, from an allocator with the cache's sizes.",
            ),
            Fault.SHARED_PAGE: (
                "pages of its own to write, and to see none that another sequence writes",
                "Share only pages that are full, as PageAllocator.fork does.",
            ),
        }
    expected, remedy = remedies[fault]
    who = {Fault.OFFSETS: "cu_seqlens", Fault.COPY: "copy_rows"}.get(fault, f"sequence {sequence}")
    return f"{who} needed {expected}{found and f', got {found}'}. {remedy}"


def bad_index(fault: Fault, sequence: int, pool: Pool, found: str, *, paged: bool) -> IndexError:
    """The error for a fault that was found on the host."""
    return IndexError(f"Bad cache index: {_explain(fault, sequence, pool, paged, found)}")


def raise_recorded(pool: Pool, paged: bool) -> None:
    """Raise for the fault that the GPU last recorded, if any, and forget it."""
    sequence, code = divmod(int(pool.fault.item()), FAULT_SPAN)
    if (fault := Fault(code)) != Fault.NONE:
        pool.fault.zero_()
        outcome = {
            Fault.COPY: "Nothing was copied.",
            Fault.OFFSETS: "That call wrote nothing, and its queries returned NaN.",
        }.get(fault, "That sequence wrote nothing, and its queries returned NaN.")
        raise IndexError(f"In an earlier call, {_explain(fault, sequence, pool, paged)} {outcome}")
