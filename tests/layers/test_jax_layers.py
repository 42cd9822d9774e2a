"""The JAX layers."""

import functools
import gc
import importlib
import weakref

import numpy as np
import pytest
from helpers import assert_within_contract
from layer_cases import EXPECTED, GRAPH, INFERENCES, KINDS, THETA, G, on_a_ring

import gradmethods as gm


class TestJax:
    @pytest.fixture(autouse=True)
    def modules(self):
        self.jax = pytest.importorskip("jax")
        self.layers = importlib.import_module("gradmethods.jax")
        self.jax.config.update("jax_enable_x64", True)

    def loss(self, theta, **options):
        return (self.layers.marginals(GRAPH, theta, **options) @ G).sum()

    @INFERENCES
    def test_check_grads(self, inference):
        from jax.test_util import check_grads

        for layer in (self.layers.marginals, self.layers.log_partition):
            function = functools.partial(layer, GRAPH, inference=inference, tol=1e-13)
            check_grads(function, (THETA,), order=1, modes=["rev"])

    @KINDS
    def test_check_grads_with_other_kinds(self, kind):
        from jax.test_util import check_grads

        graph, theta = on_a_ring(kind)
        for layer in (self.layers.marginals, self.layers.log_partition):
            function = functools.partial(layer, graph, tol=1e-13)
            check_grads(function, (theta,), order=1, modes=["rev"])

    @pytest.mark.parametrize("inference", [gm.Bethe(), gm.Truncated(gm.Bethe(), 2)], ids=repr)
    def test_the_log_of_a_state_that_underflows(self, inference):
        """Beyond a gap of 30, the log falls one to one, and its gradient stays."""

        def value_and_gradient(gap, dtype, function):
            theta = THETA[0] - gap * np.eye(GRAPH.size)[0]
            value, gradient = self.jax.jit(self.jax.value_and_grad(function))(theta.astype(dtype))
            return float(value) + gap, np.asarray(gradient)

        layer = functools.partial(self.layers.marginals, GRAPH, inference=inference)
        value, gradient = value_and_gradient(1000, np.float32, lambda t: layer(t, log=True)[0])
        expected, truth = value_and_gradient(30, float, lambda t: self.jax.numpy.log(layer(t)[0]))
        assert value == pytest.approx(expected, abs=2e-4)  # float32 has steps of 6e-5 at 1000
        assert_within_contract(gradient, truth)

    def test_grad_jit_and_vmap_in_any_order(self):
        from jax import grad, jit, vmap

        for function in (
            grad(self.loss),
            jit(grad(self.loss)),
            grad(jit(self.loss)),
            jit(vmap(grad(self.loss))),
            grad(lambda t: vmap(self.loss)(t).sum()),
        ):
            assert_within_contract(np.asarray(function(THETA)), EXPECTED)
        jacobian = self.jax.jacrev(lambda theta: self.layers.marginals(GRAPH, theta))(THETA[0])
        assert_within_contract(G @ np.asarray(jacobian), EXPECTED[0])

    def test_many_forward_passes_before_their_backward_ones(self):
        def total(thetas):
            return self.jax.lax.map(self.loss, thetas).sum()

        gradients = self.jax.grad(total)(np.tile(THETA, (5, 1)))
        assert_within_contract(np.asarray(gradients), np.tile(EXPECTED, (5, 1)))

    def transformed(self, name, function):
        """A call of `function`, from θ to a vector, under the named eager transformation."""
        from jax import grad, jacrev, vmap

        calls = {
            "grad": lambda: grad(lambda theta: function(theta).sum())(THETA),
            "vmap": lambda: vmap(function)(THETA),
            "vmap of grad": lambda: vmap(grad(lambda theta: function(theta)[0]))(THETA),
            "grad of vmap": lambda: grad(lambda theta: vmap(function)(theta).sum())(THETA),
            "jacrev": lambda: jacrev(function)(THETA[0]),
            "vmap of jacrev": lambda: vmap(jacrev(function))(THETA),
            "vjp": lambda: self.jax.vjp(function, THETA)[0],
        }
        return calls[name]().block_until_ready()

    @pytest.mark.parametrize(
        "name", ["grad", "vmap", "vmap of grad", "grad of vmap", "jacrev", "vmap of jacrev", "vjp"]
    )
    def test_eager_calls_compile_nothing_more_and_keep_nothing(self, name, caplog):
        graphs = weakref.WeakSet()

        def with_new_objects(theta):
            graph = gm.FactorGraph(GRAPH.cardinalities, GRAPH.scopes)
            graphs.add(graph)
            inference = gm.TreeReweighted(np.full(graph.n_factors, 0.6))  # cannot be hashed
            return self.layers.marginals(graph, theta, inference, gm.Auto())

        def compilations(call):
            caplog.clear()
            with self.jax.log_compiles():
                call()
            return caplog.text.count("Compiling")

        assert compilations(lambda: self.jax.jit(lambda x: x + 1)(0)) == 1  # the count works
        with gm.threads(1):  # a pool thread that starts late would still hold its job
            self.transformed(name, with_new_objects)
            assert compilations(lambda: self.transformed(name, with_new_objects)) == 0
        gc.collect()
        assert not graphs

    def test_the_backward_pass_takes_the_solutions_of_the_forward_one(self, watched):
        gradients = self.jax.vmap(self.jax.grad(functools.partial(self.loss, inference=watched)))
        for calls, function in enumerate((gradients, self.jax.jit(gradients)), 1):
            assert_within_contract(np.asarray(function(THETA)), EXPECTED)
            assert len(watched.solutions) == calls * len(THETA)

    def test_a_compiled_function_keeps_few_solutions_and_frees_them(self, watched):
        compiled = self.jax.jit(functools.partial(self.loss, inference=watched))
        for _ in range(2 * self.layers._MAX_PENDING):
            self.jax.block_until_ready(self.jax.vjp(compiled, THETA[0]))
        assert watched.alive() == self.layers._MAX_PENDING
        del compiled
        self.jax.clear_caches()
        gc.collect()
        assert watched.alive() == 0

    def test_vmap_over_any_axis(self):
        gradients = self.jax.vmap(self.jax.grad(self.loss), in_axes=1, out_axes=1)(THETA.T)
        assert_within_contract(np.asarray(gradients), EXPECTED.T)

    def test_the_callback_for_other_backends(self, monkeypatch):
        monkeypatch.setattr(self.jax, "default_backend", lambda: "gpu")
        gradients = self.jax.jit(self.jax.vmap(self.jax.grad(self.loss)))(THETA)
        assert_within_contract(np.asarray(gradients), EXPECTED)

    def test_float32_is_kept(self):
        theta = THETA.astype(np.float32)
        assert self.layers.marginals(GRAPH, theta).dtype == np.float32
        assert self.jax.jit(self.jax.grad(self.loss))(theta).dtype == np.float32

    def test_clear_errors(self):
        capped = gm.Bethe(max_iterations=1)
        with pytest.raises(gm.ConvergenceError):
            self.jax.grad(self.loss)(THETA, inference=capped)
        with pytest.raises(gm.ConvergenceError):
            self.jax.vmap(lambda theta: self.loss(theta, inference=capped))(THETA)
        compiled = self.jax.jit(lambda theta: self.loss(theta, inference=capped))
        with pytest.raises(Exception, match="reached a residual"):
            compiled(THETA).block_until_ready()
        with pytest.raises(gm.NotApplicableError, match="second derivatives"):
            self.jax.grad(lambda theta: self.jax.grad(self.loss)(theta)[0])(THETA[0])
