"""A script that has outlines-core build an automaton. It imports nothing of safeops or torch.

Its input is a pickle of `sys.path`, a regex and the most states. Its output is a pickle of the
first state and of each state's bytes and targets, or of None for too many states, or of an error.
"""

import pickle
import sys
from array import array
from typing import Any


def build(pattern: str, max_states: int) -> Any:
    from outlines_core import Index, Vocabulary

    end = 256
    try:
        index = Index(pattern, Vocabulary(end, {bytes([byte]): [byte] for byte in range(end)}))
    except ValueError as error:
        return str(error)
    if len(transitions := index.get_transitions()) > max_states:
        return None
    rows = {
        state: (array("H", row), array("I", row.values())) for state, row in transitions.items()
    }
    return index.get_initial_state(), rows


if __name__ == "__main__":
    sys.path[:], pattern, max_states = pickle.load(sys.stdin.buffer)
    pickle.dump(build(pattern, max_states), sys.stdout.buffer)
