"""Truncated sweeps on a grid, written plainly in logs for PyTorch to differentiate."""

import numpy as np
import torch


def tables_of(weights, is_banded, states, edges_shape):
    if not is_banded:
        return weights.expand(*edges_shape, states, states)
    labels = torch.arange(states)
    distance = (labels[:, None] - labels).abs().clamp(max=weights.shape[-1])
    return torch.nn.functional.pad(weights, (0, 1))[..., distance]


def there_and_back(field, tables, backward, rho):
    """Along axis 0. Returns the messages that reach each position from either side."""
    onward = [torch.zeros_like(field[0])]
    for i in range(len(field) - 1):
        cavity = field[i] + rho * onward[i] + (rho - 1) * backward[i]
        onward.append((cavity[:, :, None] + tables[i] / rho).logsumexp(1).log_softmax(-1))
    backward = [torch.zeros_like(field[0])]
    for i in range(len(field) - 1, 0, -1):
        cavity = field[i] + rho * backward[-1] + (rho - 1) * onward[i]
        backward.append((cavity[:, None] + tables[i - 1] / rho).logsumexp(2).log_softmax(-1))
    return torch.stack(onward), torch.stack(backward[::-1])


def log_messages(logits, horizontal, vertical, is_banded, rho, sweeps):
    """Rightwards, leftwards, downwards and upwards, each as (height, width, states)."""
    states, height, width = logits.shape
    unary = logits.permute(1, 2, 0)
    across = tables_of(horizontal, is_banded, states, (height, width - 1)).transpose(0, 1)
    along = tables_of(vertical, is_banded, states, (height - 1, width))
    left = down = up = torch.zeros_like(unary)
    for _ in range(sweeps):
        field = (unary + rho * (down + up)).transpose(0, 1)
        right, left = there_and_back(field, across, left.transpose(0, 1), rho)
        right, left = right.transpose(0, 1), left.transpose(0, 1)
        down, up = there_and_back(unary + rho * (right + left), along, up, rho)
    return right, left, down, up


def output_and_gradients(arrays, is_banded, rho, sweeps, log, g):
    inputs = [torch.tensor(np.array(array, np.float64), requires_grad=True) for array in arrays]
    messages = log_messages(*inputs, is_banded, rho, sweeps)
    beliefs = inputs[0] + rho * sum(messages).permute(2, 0, 1)
    output = beliefs.log_softmax(0) if log else beliefs.softmax(0)
    g = torch.tensor(np.array(g, np.float64))
    gradients = torch.autograd.grad(output, inputs, g, materialize_grads=True)
    return output.detach().numpy(), [gradient.numpy() for gradient in gradients]
