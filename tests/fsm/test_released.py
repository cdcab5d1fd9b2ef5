"""released/0.1.0.pt holds machines that safeops 0.1.0 pickled, and the results that it gave."""

from pathlib import Path

import torch


def test_pickled_machines_give_the_same_results():
    stored = torch.load(Path(__file__).with_name("released") / "0.1.0.pt", weights_only=False)
    chat, fsm, tokens = stored["chat"], stored["fsm"], stored["tokens"]
    assert [x.tolist() for x in chat(tokens)] == [x.tolist() for x in stored["segments"]]
    assert torch.equal(chat.labels(tokens), stored["labels"])
    assert torch.equal(fsm(tokens), stored["states"])
    assert fsm.states == ("out", "in")
