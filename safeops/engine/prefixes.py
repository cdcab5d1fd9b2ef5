"""Finds what a call's prompts have in common, so that it is computed once."""

from dataclasses import dataclass, field
from itertools import pairwise

from safeops.engine.requests import Ids, Job, Request


@dataclass
class _Node:
    job: Job
    first: int  # the lowest index of the requests below it
    size: int = 1  # their number
    children: list["_Node"] = field(default_factory=list)

    def add(self, child: "_Node") -> None:
        self.children.append(child)
        self.first, self.size = min(self.first, child.first), self.size + child.size


def share_prefixes(requests: list[Request], page_size: int | None) -> list[Request]:
    """Link the requests into a tree of prefixes, and return them in the order to start them.

    Equal prompts share all but their last token, whose logits each needs. Others share whole
    pages, or with a `page_size` of None, nothing. Only those with the same horizon share.
    """
    groups: dict[int, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.horizon, []).append(request)
    return [x for group in groups.values() for x in _link(group, page_size)]


def _link(requests: list[Request], page_size: int | None) -> list[Request]:
    horizon, last = requests[0].horizon, max(request.index for request in requests)
    # The samples of a prompt have one array, whose bytes we make once.
    keys = {
        id(prompt): prompt.tobytes()
        for prompt in {id(x.prompt): x.prompt for x in requests}.values()
    }
    ordered = sorted(requests, key=lambda request: keys[id(request.prompt)])
    shared = [_shared(a.prompt, b.prompt, page_size) for a, b in pairwise(ordered)]

    # In sorted order, each prefix is a run of neighbours. The stack holds those not yet closed.
    stack = [root := _Node(Job(requests[0].prompt[:0]), last, 0)]
    for request, with_next in zip(ordered, [*shared, 0], strict=True):
        node = _Node(request, request.index)
        while stack[-1].job.length > with_next:
            stack[-1].add(node)
            node = stack.pop()
        if stack[-1].job.length < with_next:
            stack.append(_Node(Job(request.prompt[:with_next], horizon=horizon), last, 0))
        stack[-1].add(node)

    # Depth first, with the largest branch last. The last to fork from a prefix takes its place,
    # so at most log₂ of the requests' number wait at a time.
    result, stack = [], [root]
    while stack:
        node = stack.pop()
        if isinstance(node.job, Request):
            result.append(node.job)
        for child in sorted(node.children, key=lambda x: (x.size, x.first), reverse=True):
            child.job.parent = None if node is root else node.job
            stack.append(child)
    return result


def _shared(a: Ids, b: Ids, page_size: int | None) -> int:
    most = min(len(a), len(b)) - 1
    differences = (a[: most + 1] != b[: most + 1]).nonzero()[0]
    if len(a) == len(b) and len(differences) == 0:
        return most
    length = min(int(differences[0]), most) if len(differences) else most
    return 0 if page_size is None else length - length % page_size
