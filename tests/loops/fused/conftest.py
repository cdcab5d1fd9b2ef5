import pytest


@pytest.fixture
def auto_fuses(monkeypatch):
    """backend="auto" fuses on any device, as it does on CUDA."""
    monkeypatch.setattr("safeops.loops.api._fuses_on", lambda device: True)
