from safeops.fsm.segment import Segments, segment_fsm

__all__ = ["Segments", "segment_fsm"]
