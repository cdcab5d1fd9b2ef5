"""How long the segment machine takes to compile, by length: as an op, as loops, and unrolled."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from safeops_bench import fsm
from safeops_bench.case import Case, Contender

BLOCK = "compile time"
BATCH = 8
LENGTHS = (32, 32768)
UNROLLED_LENGTHS = (2, 4, 8, 16, 32)
TRIES = 3
VARIANTS = ("plain", "op")  # the latter leaves out the loops, which take minutes


def cases(
    _: dict[str, int], dtype: torch.dtype, device: torch.device, variant: str = "plain"
) -> Iterator[Case]:
    loops = variant != "op"
    backends = ("triton",) * (device.type == "cuda") + ("torch",) + ("scan", "while_loop") * loops
    jobs: list[tuple[str, Callable[..., object], tuple[int, ...], int]] = [
        (f"segment_fsm, {name}", partial(fsm.ours, backend=name), LENGTHS, TRIES)
        for name in backends
    ]
    if loops:
        jobs.append(("scan, unroll=8", fsm.our_scan(device), LENGTHS, TRIES))
        jobs.append(("where loop, unrolled", fsm.where_loop, UNROLLED_LENGTHS, 1))
    for task, function, lengths, tries in jobs:
        for length in lengths:
            tokens = torch.randint(fsm.VOCABULARY, (BATCH, length), dtype=dtype, device=device)
            contender = Contender(task, function, compiled=True, capturable=False, cold_tries=tries)
            yield fsm.make_case((BLOCK, task), tokens, contender, [])
