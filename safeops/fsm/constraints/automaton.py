"""Has outlines-core turn a plain regex into a deterministic automaton over bytes.

A short regex can need 2³⁰ states, and outlines-core has no limit and can't be interrupted. So it
runs in a process of its own, which we stop once it has used more than a machine that fits would.
"""

import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from safeops.fsm.tabulate import MAX_STATES

DEAD, START = 0, 1
MAX_CPU_SECONDS = 5
MAX_BYTES = 2**30
TOO_LARGE = (
    f"A machine can have {MAX_STATES:,} states, but this one needs more. A repeat such as "
    "{1,500}, maxLength or maxItems takes new states for each count, so lower or drop those."
)


class Automaton(NamedTuple):
    transitions: NDArray[np.int16]  # [states, 256]
    accepts: NDArray[np.bool_]  # [states]


def byte_automaton(pattern: str) -> Automaton:
    # With a NUL at the end, a short match doesn't hide a longer one, as "a" would in "a|ab". With
    # one at the start, the states for a search, which outlines-core builds too, stay few.
    result = _run_worker(rf"\x00(?:{pattern})\x00")
    if result is None:
        raise ValueError(TOO_LARGE)
    if isinstance(result, str):
        raise ValueError(f"outlines-core can't build this constraint: {result:.300}")
    first, rows = result
    names = np.array(sorted({*rows}.union(*(targets for _, targets in rows.values()))))
    table = np.full((len(names), 257), -1, np.int32)
    for name, (symbols, targets) in rows.items():
        table[names.searchsorted(name), symbols] = names.searchsorted(targets)

    # Number the states that lie between the two NULs.
    order = [-1, int(table[names.searchsorted(first), 0])]
    seen = set(order)
    for state in order:
        found = set(table[state, 1:256].tolist()) - seen if state >= 0 else set()
        order += sorted(found)
        seen |= found
    if len(order) + 2 > MAX_STATES:  # Reading tokens takes up to two more.
        raise ValueError(TOO_LARGE)
    numbers = np.full(len(names) + 1, DEAD, np.int16)
    numbers[order[START:]] = np.arange(START, len(order))
    transitions, accepts = numbers[table[order, :256]], table[order, 0] >= 0
    transitions[DEAD], transitions[:, 0], accepts[DEAD] = DEAD, DEAD, False
    return Automaton(transitions, accepts)


def _run_worker(pattern: str) -> Any:
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("worker.py"))]
    with TemporaryFile() as request, TemporaryFile() as reply, TemporaryFile("w+") as errors:
        pickle.dump((sys.path, pattern, MAX_STATES + 2), request)
        request.seek(0)
        with subprocess.Popen(command, stdin=request, stdout=reply, stderr=errors) as worker:
            try:
                while worker.poll() is None:
                    if _is_over_budget(worker.pid):
                        return None
                    with suppress(subprocess.TimeoutExpired):
                        worker.wait(0.02)
            finally:
                worker.kill()
        errors.seek(0), reply.seek(0)
        if worker.returncode != 0:
            raise RuntimeError(f"outlines-core failed with {worker.returncode}: {errors.read()}")
        return pickle.load(reply)


def _is_over_budget(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return bool(
            process.cpu_times().user > MAX_CPU_SECONDS or process.memory_info().rss > MAX_BYTES
        )
    return False
