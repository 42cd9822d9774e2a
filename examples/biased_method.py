"""A gradient method of your own: perturbation that stops inference early, so is cheap but biased.

Check it, and then compare it with a built-in method:

    gradmethods check examples/biased_method.py:LooseRerun
    gradmethods compare --methods backbp examples/biased_method.py:LooseRerun \
        --tol 1e-2,1e-4,1e-6 --out out/biased
"""

from dataclasses import dataclass

import numpy as np

import gradmethods as gm


@dataclass(frozen=True)
class LooseRerun(gm.GradientMethod):
    """One-sided differences, with the rerun cut short whatever `tol` asks for."""

    step: float = 1e-4
    """The largest change in an entry of θ."""
    looseness: float = 0.01
    """The rerun stops once its error is this share of the step."""

    def compute(self, solution, g):
        largest = np.abs(g).max()
        step = self.step / largest if largest > 0 else self.step
        moved = solution.resolve(solution.model.theta + step * g, tol=self.looseness * self.step)
        work = gm.Work(inference_runs=1, sweeps=moved.iterations)
        return gm.Gradient((moved.marginals - solution.marginals) / step, work=work)
