"""The PyTorch and JAX layers."""

import importlib

import numpy as np
import pytest
from helpers import FOUR, assert_within_contract, random_g

import gradmethods as gm

GRAPH = gm.FactorGraph([2, 3, 2], [(0, 1), (1, 2), (2, 0)])
THETA = np.stack([gm.random_model(GRAPH, seed=seed).theta for seed in range(3)])
G = random_g(gm.Model(GRAPH, THETA[0]))
EXPECTED = np.stack([gm.Cholesky(1e-9).gradient(gm.infer(gm.Model(GRAPH, row)), G).values for row in THETA])
INFERENCES = pytest.mark.parametrize(
    "inference", [gm.Bethe(), gm.TreeReweighted(), gm.MeanField(), gm.Exact()], ids=repr
)


class TestTorch:
    @pytest.fixture(autouse=True)
    def modules(self):
        self.torch, self.layers = pytest.importorskip("torch"), importlib.import_module("gradmethods.torch")
        self.theta = self.torch.tensor(THETA, requires_grad=True)

    @INFERENCES
    def test_gradcheck(self, inference):
        for layer in (self.layers.marginals, self.layers.log_partition):
            for theta in (self.theta[0], self.theta[:2]):
                assert self.torch.autograd.gradcheck(
                    lambda t, f=layer: f(GRAPH, t, inference, tol=1e-13), theta, fast_mode=True
                )

    @pytest.mark.parametrize("method", FOUR)
    def test_any_method_is_the_backward_pass(self, method):
        (self.layers.marginals(GRAPH, self.theta, method=method()) @ self.torch.tensor(G)).sum().backward()
        assert_within_contract(self.theta.grad.numpy(), EXPECTED)

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_the_dtype_is_kept(self, dtype):
        theta = self.theta.detach().to(getattr(self.torch, dtype)).requires_grad_()
        marginals = self.layers.marginals(GRAPH, theta)
        marginals.square().sum().backward()
        assert marginals.dtype == theta.grad.dtype == self.layers.log_partition(GRAPH, theta).dtype == theta.dtype

    def test_another_device_gets_its_tensors_back(self):
        if not self.torch.cuda.is_available():
            pytest.skip("needs a GPU")
        theta = self.theta.detach().cuda().requires_grad_()
        marginals = self.layers.marginals(GRAPH, theta)
        marginals.square().sum().backward()
        assert marginals.device == theta.grad.device == theta.device

    def test_a_large_batch_between_other_operations(self):
        graph = gm.FactorGraph.grid(60, 60, 5)
        models = [gm.random_model(graph, 0.5, seed) for seed in range(2)]
        theta = self.torch.tensor(np.stack([model.theta for model in models]), requires_grad=True)
        self.layers.marginals(graph, theta * 1.0).square().sum().backward()
        for model, gradient in zip(models, theta.grad, strict=True):
            solution = gm.infer(model)
            assert_within_contract(gradient.numpy(), gm.Symmlq().gradient(solution, 2 * solution.marginals).values)

    def test_an_empty_batch(self):
        self.layers.marginals(GRAPH, self.theta[:0]).sum().backward()
        assert self.layers.log_partition(GRAPH, self.theta[:0]).shape == (0,)

    def test_changing_the_output_does_not_corrupt_the_backward_pass(self):
        marginals = self.layers.marginals(GRAPH, self.theta[0])
        marginals.mul_(self.torch.tensor(G)).sum().backward()
        assert_within_contract(self.theta.grad[0].numpy(), EXPECTED[0])

    def test_clear_errors(self):
        with pytest.raises(gm.ConvergenceError):
            self.layers.marginals(GRAPH, self.theta, gm.Bethe(max_iterations=1))
        with pytest.raises(gm.InvalidModelError, match="last axis"):
            self.layers.marginals(GRAPH, self.theta.T)
        for value in (self.layers.marginals(GRAPH, self.theta)[0, 0], self.layers.log_partition(GRAPH, self.theta)[0]):
            (gradient,) = self.torch.autograd.grad(value, self.theta, create_graph=True)
            with pytest.raises(gm.NotApplicableError, match="second derivatives"):
                gradient.square().sum().backward()

    @pytest.mark.parametrize("is_per_edge", [False, True])
    def test_grid_crf_is_the_library_on_a_grid(self, is_per_edge):
        model, crf = gm.random_model(gm.FactorGraph.grid(3, 4, 3)), self.layers.GridCRF(3, tol=1e-13).double()
        graph, theta = model.graph, model.theta.copy()
        if not is_per_edge:
            self.torch.nn.init.uniform_(crf.pairwise)
            graph.horizontal_view(theta)[:], graph.vertical_view(theta)[:] = crf.pairwise.detach().numpy()
        views = (graph.pixels_view, graph.horizontal_view, graph.vertical_view)[: 3 if is_per_edge else 1]
        pixels, *edges = (self.torch.tensor(view(theta)[None], requires_grad=True) for view in views)
        output = crf(pixels.permute(0, 3, 1, 2), *edges)
        expected = graph.pixels_view(gm.infer(gm.Model(graph, theta), crf.inference).marginals)
        assert output.is_contiguous()  # or the backward pass of nll_loss fails
        assert np.allclose(output[0].permute(1, 2, 0).detach(), expected)
        assert self.torch.autograd.gradcheck(crf, (pixels.permute(0, 3, 1, 2), *edges), fast_mode=True)
        output.square().sum().backward()
        assert (crf.pairwise.grad is None) == is_per_edge


class TestJax:
    @pytest.fixture(autouse=True)
    def modules(self):
        self.jax, self.layers = pytest.importorskip("jax"), importlib.import_module("gradmethods.jax")
        self.jax.config.update("jax_enable_x64", True)

    def loss(self, theta, **options):
        return (self.layers.marginals(GRAPH, theta, **options) @ G).sum()

    @INFERENCES
    def test_check_grads(self, inference):
        from jax.test_util import check_grads

        for layer in (self.layers.marginals, self.layers.log_partition):
            check_grads(lambda theta, f=layer: f(GRAPH, theta, inference, tol=1e-13), (THETA,), order=1, modes=["rev"])

    def test_grad_jit_and_vmap_in_any_order(self):
        grad, jit, vmap = self.jax.grad, self.jax.jit, self.jax.vmap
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

        assert_within_contract(np.asarray(self.jax.grad(total)(np.tile(THETA, (5, 1)))), np.tile(EXPECTED, (5, 1)))

    def test_the_callback_for_other_backends(self, monkeypatch):
        monkeypatch.setattr(self.jax, "default_backend", lambda: "gpu")
        gradients = self.jax.jit(self.jax.vmap(self.jax.grad(self.loss)))(THETA)
        assert_within_contract(np.asarray(gradients), EXPECTED)

    def test_float32_is_kept(self):
        theta = THETA.astype(np.float32)
        assert (
            self.layers.marginals(GRAPH, theta).dtype
            == self.jax.jit(self.jax.grad(self.loss))(theta).dtype
            == np.float32
        )

    def test_clear_errors(self):
        capped = gm.Bethe(max_iterations=1)
        with pytest.raises(gm.ConvergenceError):
            self.jax.grad(self.loss)(THETA, inference=capped)
        with pytest.raises(Exception, match="reached a residual"):
            self.jax.jit(lambda theta: self.loss(theta, inference=capped))(THETA).block_until_ready()
        with pytest.raises(gm.NotApplicableError, match="second derivatives"):
            self.jax.grad(lambda theta: self.jax.grad(self.loss)(theta)[0])(THETA[0])
