"""Truncated inference as the docs define it, written plainly in NumPy or PyTorch."""

import numpy as np
import scipy.special

import gradmethods as gm


def forests_of(graph):
    scopes = graph.scopes
    for width in range(1, graph.n_variables + 1):
        height, remainder = divmod(graph.n_variables, width)
        if not remainder and gm.FactorGraph.grid(height, width, 1).scopes == scopes:
            split = height * (width - 1)
            return [range(split), range(split, len(scopes))]
    forests = []
    left = list(range(len(scopes)))
    while left:
        tree_of = list(range(graph.n_variables))
        forests.append([])
        for factor in left:
            trees = {tree_of[variable] for variable in scopes[factor]}
            if len(trees) == len(scopes[factor]):
                forests[-1].append(factor)
                tree_of = [min(trees) if tree in trees else tree for tree in tree_of]
        left = [factor for factor in left if factor not in forests[-1]]
    return forests


def order_of(graph):
    """The (factor, variable) of each update in a sweep."""
    scopes = graph.scopes

    def visit(parent, waiting, inward, outward):
        for factor in [factor for factor in waiting if parent in scopes[factor]]:
            waiting.remove(factor)
            children = [variable for variable in scopes[factor] if variable != parent]
            outward += [(factor, child) for child in children]
            for child in children:
                visit(child, waiting, inward, outward)
            inward.append((factor, parent))

    order = []
    for forest in forests_of(graph):
        waiting = list(forest)
        inward = []
        outward = []
        for root in reversed(range(graph.n_variables)):
            visit(root, waiting, inward, outward)
        order += inward + outward
    return order


class PlainSweeps:
    """`logs` are the flat log-marginals of a dense graph, as a function of a finite θ."""

    def __init__(self, graph, theta, truncated, xp=np):
        self.xp = xp
        self.scopes = graph.scopes
        self.variables = range(graph.n_variables)
        entries = np.arange(graph.size)
        self.unaries = [theta[graph.variable_view(entries, i)] for i in self.variables]
        self.tables = [
            theta[graph.factor_view(entries, a).ravel()].reshape(
                graph.factor_view(entries, a).shape
            )
            for a in range(graph.n_factors)
        ]
        if isinstance(truncated.inference, gm.MeanField):
            blocks, self.log_partition = self.mean_field(truncated.sweeps)
        else:
            counting = truncated.inference.counting(graph)
            blocks, self.log_partition = self.pass_messages(graph, counting, truncated.sweeps)
        self.logs = xp.concatenate([block.reshape(-1) for block in blocks])

    def log_sum(self, rows):
        return (scipy.special if self.xp is np else self.xp).logsumexp(rows, -1)

    def normalised(self, logs):
        return logs - self.log_sum(logs.reshape(-1))

    def joint(self, factor, vector_of, skipped=None):
        """The sum of a vector along each of the table's axes."""
        scope = self.scopes[factor]
        total = 0 * self.tables[factor]
        for variable in scope:
            if variable != skipped:
                shape = [-1 if other == variable else 1 for other in scope]
                total = total + vector_of(factor, variable).reshape(shape)
        return total

    def by_state(self, table, factor, variable):
        moved = self.xp.moveaxis(table, self.scopes[factor].index(variable), 0)
        return moved.reshape(len(moved), -1)

    def factors_of(self, variable):
        return [a for a, scope in enumerate(self.scopes) if variable in scope]

    def pass_messages(self, graph, counting, sweeps):
        c = counting.factors.tolist()
        totals = [
            counting.variables[i] + sum(c[a] for a in self.factors_of(i)) for i in self.variables
        ]
        order = order_of(graph)
        messages = {(a, i): 0 * self.unaries[i] for a, i in order}

        def belief(i):
            received = sum(c[a] * messages[a, i] for a in self.factors_of(i))
            return (self.unaries[i] + received) / float(totals[i])

        def cavity(a, i):
            return self.normalised(belief(i)) - messages[a, i]

        for a, i in order * sweeps:
            table = self.tables[a] / c[a] + self.joint(a, cavity, skipped=i)
            messages[a, i] = self.normalised(self.log_sum(self.by_state(table, a, i)))

        blocks = [belief(i) for i in self.variables]
        blocks += [table / c[a] + self.joint(a, cavity) for a, table in enumerate(self.tables)]
        weighted = zip(totals + c, blocks, strict=True)
        log_partition = sum(float(w) * self.log_sum(block.reshape(-1)) for w, block in weighted)
        return [self.normalised(block) for block in blocks], log_partition

    def mean_field(self, sweeps):
        logs = [self.normalised(unary) for unary in self.unaries]

        def belief(_, i):
            return logs[i]

        for i in list(self.variables) * sweeps:
            field = self.unaries[i]
            for a in self.factors_of(i):
                terms = self.tables[a] * self.xp.exp(self.joint(a, belief, skipped=i))
                field = field + self.by_state(terms, a, i).sum(-1)
            logs[i] = self.normalised(field)

        blocks = logs + [self.joint(a, belief) for a in range(len(self.tables))]
        weights = [self.unaries[i] - logs[i] for i in self.variables] + self.tables
        pairs = zip(blocks, weights, strict=True)
        return blocks, sum((self.xp.exp(block) * weight).sum() for block, weight in pairs)
