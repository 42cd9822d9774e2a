"""Message passing on any model. Messages are logs, so no range of potentials can overflow it."""

import math

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.compiled.jit import kernel
from gradmethods.inference.factor_update import (
    Factors,
    evaluate_factors,
    new_workspace,
    prepare_factors,
    update_factor,
)
from gradmethods.inference.messages import (
    GROWTH,
    NEGLIGIBLE,
    belief_sums,
    exponentials,
    message_floor,
    normalise,
)
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model
from gradmethods.model.moments import node_entries
from gradmethods.model.schedule import Steps, schedule
from gradmethods.model.tables import messages_of, slot_entries, slots_of

_LOG_NEGLIGIBLE = math.log(NEGLIGIBLE)


class GeneralSweeps:
    def __init__(self, model: Model, counting: CountingNumbers, messages: Floats | None) -> None:
        self._model, self._rho = model, counting.factors
        self._messages = np.zeros(model.graph.message_size) if messages is None else messages.copy()
        self._refresh_beliefs()
        self._factors = prepare_factors(model, counting.factors)
        self._floor = message_floor(model, counting.smallest)

    def _refresh_beliefs(self) -> None:
        self._beliefs = belief_sums(self._model, self._rho, self._messages)
        normalise(self._model.graph, self._beliefs)

    def beliefs(self) -> Floats:
        return exponentials(self._beliefs)

    def tilt(self, weights: Floats) -> None:
        """Multiply the beliefs by `weights`, as if the variables' potentials had changed."""
        self._beliefs += np.log(weights)

    def sweep(self, damping: float) -> float:
        """Update each factor's messages. Returns the largest change in one's log."""
        arguments = self._factors, self._messages, self._beliefs, damping, self._floor
        results = schedule(self._model.graph).sweep(_sweep, *arguments)
        if any(jump > 1e3 for _, jump in results):
            self._refresh_beliefs()  # running sums lose digits to large terms
        return max((change for change, _ in results), default=0.0)

    def log_messages(self) -> Floats:
        return self._messages

    def finish(self) -> tuple[Floats, Floats, bool]:
        """The marginals, the messages, and whether those are logs."""
        graph, marginals = self._model.graph, np.empty(self._model.graph.size)
        normalise(graph, self._beliefs)
        marginals[: graph.node_size] = self.beliefs()
        evaluate_factors(self._factors, self._beliefs.take(node_entries(graph)) - self._messages, marginals)
        return marginals, self._messages, True


@kernel
def _sweep(
    start: int,
    stop: int,
    steps: Steps,
    factors: Factors,
    messages: Floats,
    beliefs: Floats,
    damping: float,
    floor: float,
) -> tuple[float, float]:
    """Returns the largest undamped change at a state that matters, and the largest step taken anywhere."""
    layout, work = factors.layout, new_workspace(factors)
    change = jump = 0.0
    for factor in steps[start:stop, 0]:
        first, _ = messages_of(layout, factor)
        for slot in slots_of(layout, factor):
            message, node, states = slot_entries(layout, slot)
            for a in range(states):
                work.cavities[message - first + a] = beliefs[node + a] - messages[message + a]
        update_factor(factors, factor, work)
        for slot in slots_of(layout, factor):
            message, node, states = slot_entries(layout, slot)
            peak = -math.inf
            for a in range(states):
                belief, wanted = beliefs[node + a], work.sums[message - first + a]
                if belief > -math.inf:
                    if belief > _LOG_NEGLIGIBLE or wanted - belief > GROWTH:
                        change = max(change, abs(wanted - belief))
                    step = max((1 - damping) * (wanted - belief), floor - messages[message + a])
                    jump = max(jump, abs(step))
                    messages[message + a] += step
                    beliefs[node + a] += factors.rho[factor] * step
                    peak = max(peak, messages[message + a])
            if abs(peak) > 8:  # a message's scale means nothing, and is only kept from drifting
                for a in range(states):
                    messages[message + a] = min(messages[message + a] - peak, 0.0)
    return change, jump
