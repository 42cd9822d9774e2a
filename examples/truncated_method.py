"""A gradient method of your own: perturbation that stops inference early, and so is cheap but biased.

gradmethods check examples/truncated_method.py:Truncated
gradmethods compare --methods backbp examples/truncated_method.py:Truncated --tol 1e-2,1e-4,1e-6 --out out/mine
"""

from dataclasses import dataclass

import numpy as np

import gradmethods as gm


@dataclass(frozen=True)
class Truncated(gm.GradientMethod):
    """One-sided differences, with the rerun cut short whatever `tol` asks for."""

    step: float = 1e-4
    looseness: float = 0.01
    """The rerun stops once its error is this share of the step."""

    def compute(self, solution, g):
        step = self.step / (np.abs(g).max() or 1.0)
        moved = solution.resolve(solution.model.theta + step * g, tol=self.looseness * self.step)
        work = gm.Work(inference_runs=1, sweeps=moved.iterations)
        return gm.Gradient((moved.marginals - solution.marginals) / step, work=work)
