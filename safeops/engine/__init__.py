"""Generation with continuous batching. Read api.py, then scheduler.py, then runner.py."""

from safeops.engine.api import Engine
from safeops.engine.requests import Completion, Event

__all__ = ["Completion", "Engine", "Event"]
