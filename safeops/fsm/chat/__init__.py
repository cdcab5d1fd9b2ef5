from safeops.fsm.chat.formats import ChatFormat
from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segmenter import ChatSegmenter
from safeops.fsm.chat.segments import ChatSegments

__all__ = ["ChatFormat", "ChatPart", "ChatSegmenter", "ChatSegments"]
