"""The PyTorch layers."""

import functools
import importlib

import numpy as np
import pytest
from helpers import FOUR, assert_within_contract
from layer_cases import EXPECTED, GRAPH, INFERENCES, KINDS, THETA, G, on_a_ring

import gradmethods as gm


class TestTorch:
    @pytest.fixture(autouse=True)
    def modules(self):
        self.torch = pytest.importorskip("torch")
        self.layers = importlib.import_module("gradmethods.torch")
        self.theta = self.torch.tensor(THETA, requires_grad=True)

    @INFERENCES
    def test_gradcheck(self, inference):
        for layer in (self.layers.marginals, self.layers.log_partition):
            function = functools.partial(layer, GRAPH, inference=inference, tol=1e-13)
            for theta in (self.theta[0], self.theta[:2]):
                assert self.torch.autograd.gradcheck(function, theta, fast_mode=True)

    @KINDS
    def test_gradcheck_with_other_kinds_and_logs(self, kind):
        graph, theta = on_a_ring(kind)
        theta = self.torch.tensor(theta, requires_grad=True)
        logs = functools.partial(self.layers.marginals, log=True)
        for layer in (self.layers.marginals, self.layers.log_partition, logs):
            function = functools.partial(layer, graph, tol=1e-13)
            assert self.torch.autograd.gradcheck(function, theta, fast_mode=True)
        assert self.torch.allclose(logs(graph, theta).exp(), self.layers.marginals(graph, theta))

    @pytest.mark.parametrize("method", FOUR)
    def test_any_method_is_the_backward_pass(self, method):
        marginals = self.layers.marginals(GRAPH, self.theta, method=method())
        (marginals @ self.torch.tensor(G)).sum().backward()
        assert_within_contract(self.theta.grad.numpy(), EXPECTED)

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_the_dtype_is_kept(self, dtype):
        theta = self.theta.detach().to(getattr(self.torch, dtype)).requires_grad_()
        marginals = self.layers.marginals(GRAPH, theta)
        marginals.square().sum().backward()
        assert marginals.dtype == theta.dtype
        assert theta.grad.dtype == theta.dtype
        assert self.layers.log_partition(GRAPH, theta).dtype == theta.dtype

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
            expected = gm.Symmlq().gradient(solution, 2 * solution.marginals).values
            assert_within_contract(gradient.numpy(), expected)

    def loss(self, theta, inference):
        return (self.layers.marginals(GRAPH, theta, inference) @ self.torch.tensor(G)).sum()

    def test_solutions_are_freed_with_the_saved_tensors(self, watched):
        loss = self.loss(self.theta, watched)
        loss.backward(retain_graph=True)
        assert watched.alive() == len(THETA)
        loss.backward()
        assert watched.alive() == 0
        assert len(watched.solutions) == len(THETA)
        assert_within_contract(self.theta.grad.numpy(), 2 * EXPECTED)

    def test_no_solution_is_kept_without_a_gradient(self, watched):
        with self.torch.no_grad():
            unrecorded = self.loss(self.theta, watched)
        constant = self.loss(self.theta.detach(), watched)
        assert unrecorded == constant
        assert watched.alive() == 0

    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_checkpointing_keeps_no_solution_and_solves_twice(self, is_reentrant, watched):
        from torch.utils.checkpoint import checkpoint

        loss = checkpoint(self.loss, self.theta, watched, use_reentrant=is_reentrant)
        assert watched.alive() == 0
        loss.backward()
        assert watched.alive() == 0
        assert len(watched.solutions) == 2 * len(THETA)
        assert_within_contract(self.theta.grad.numpy(), EXPECTED)

    def test_a_hook_that_copies_the_saved_tensors(self, watched):
        with self.torch.autograd.graph.saved_tensors_hooks(self.torch.clone, lambda copy: copy):
            loss = self.loss(self.theta, watched)
        assert watched.alive() == 0
        loss.backward()
        assert_within_contract(self.theta.grad.numpy(), EXPECTED)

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
        for value in (
            self.layers.marginals(GRAPH, self.theta)[0, 0],
            self.layers.log_partition(GRAPH, self.theta)[0],
        ):
            (gradient,) = self.torch.autograd.grad(value, self.theta, create_graph=True)
            with pytest.raises(gm.NotApplicableError, match="second derivatives"):
                gradient.square().sum().backward()

    @pytest.mark.parametrize("is_per_edge", [False, True])
    def test_grid_crf_is_the_library_on_a_grid(self, is_per_edge):
        graph = gm.FactorGraph.grid(3, 4, 3)
        theta = gm.random_model(graph).theta.copy()
        crf = self.layers.GridCRF(3, tol=1e-13).double()

        def batch_of_one(view):
            return self.torch.tensor(view(theta)[None], requires_grad=True)

        inputs = [batch_of_one(graph.pixels_view).permute(0, 3, 1, 2)]
        if is_per_edge:
            inputs += [batch_of_one(graph.horizontal_view), batch_of_one(graph.vertical_view)]
        else:
            self.torch.nn.init.uniform_(crf.pairwise)
            tables = crf.pairwise.detach().numpy()
            graph.horizontal_view(theta)[:] = tables[0]
            graph.vertical_view(theta)[:] = tables[1]
        output = crf(*inputs)
        expected = graph.pixels_view(gm.infer(gm.Model(graph, theta), crf.inference).marginals)
        assert output.is_contiguous()  # or the backward pass of nll_loss fails
        assert np.allclose(output[0].permute(1, 2, 0).detach(), expected)
        assert self.torch.autograd.gradcheck(crf, tuple(inputs), fast_mode=True)
        output.square().sum().backward()
        assert (crf.pairwise.grad is None) == is_per_edge
