from typing import NamedTuple


class Costs(NamedTuple):
    back_bp: float
    cholesky: float
    symmlq: float


def predicted_costs(solution, tol):
    return Costs(1 if solution.rate < 0.9 else 4, 3, 2)
