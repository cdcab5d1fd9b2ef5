from safeops.sampling.api import sample

__all__ = ["sample"]
