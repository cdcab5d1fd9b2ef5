from safeops.cache.state.module import StateCache

__all__ = ["StateCache"]
