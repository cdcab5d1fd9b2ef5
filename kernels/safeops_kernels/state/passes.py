"""What every path of a StateCache offers: `advance`, then `recur` or `convolve`; and `refusals`.

`recur` runs linear attention's own kernels, which read and write each state at its row.
"""

from safeops_kernels.delta import passes as delta
from safeops_kernels.linear import passes as additive
from safeops_kernels.linear import recurrent
from safeops_kernels.linear.problem import Outputs, Problem
from safeops_kernels.state.advance import Step, advance
from safeops_kernels.state.convolve import convolve
from safeops_kernels.state.padding import run_padded
from safeops_kernels.state.screen import refusals

__all__ = ["advance", "convolve", "recur", "refusals"]


def recur(step: Step, problem: Problem, outputs: Outputs) -> None:
    problem = problem._replace(homes=step.homes)
    forward = additive.forward if problem.beta is None else delta.forward
    if recurrent.suits(problem):  # that kernel reads the marks
        forward(problem, outputs)
    else:
        run_padded(forward, problem, outputs, step.homes.marks)
