"""The families that we know and refuse, each with the reason."""

REFUSED: dict[str, str] = {}
