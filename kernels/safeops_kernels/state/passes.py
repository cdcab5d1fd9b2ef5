"""What every path of a StateCache offers: `advance`, then `recur` or `convolve`; and `refusals`.

`recur` runs linear attention's own kernels, which read and write each state at its row.
"""

from safeops_kernels.args import LinearInputs, LinearOutputs
from safeops_kernels.delta import launch as delta
from safeops_kernels.linear import launch as additive
from safeops_kernels.state.advance import Step, advance
from safeops_kernels.state.convolve import convolve
from safeops_kernels.state.screen import refusals

__all__ = ["advance", "convolve", "recur", "refusals"]


def recur(step: Step, problem: LinearInputs, outputs: LinearOutputs) -> None:
    problem = problem._replace(state_rows=step.homes)
    forward = additive.forward if problem.beta is None else delta.forward
    forward(problem, outputs)
