"""Small models, and real `torch.compile` backends with a fault, for the tests of whole graphs."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.norm2(x))))


def transformer(depth=1, width=32, dtype=torch.float32):
    """A model and its input."""
    model = nn.Sequential(*(Block(width) for _ in range(depth)))
    return model.to(dtype), torch.randn(2, 12, width, dtype=dtype)


def scaling(chosen, factor=1.05):
    """A backend that scales the result of each node for which `chosen` is true."""

    def backend(graph, examples):
        for node in [node for node in graph.graph.nodes if node.op.startswith("call") and chosen(node)]:
            with graph.graph.inserting_after(node):
                scaled = graph.graph.call_function(torch.mul, (node, factor))
            node.replace_all_uses_with(scaled, lambda user: user is not scaled)  # noqa: B023
        graph.recompile()
        return graph

    return backend


def calls(node, name):
    return node.op.startswith("call") and getattr(node.target, "__name__", node.target).split(".")[0] == name


def wrong_silu(graph, examples):
    return scaling(lambda node: calls(node, "silu"))(graph, examples)


class _SteeperBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.1


def steeper(x):
    return _SteeperBackward.apply(x)


def wrong_silu_backward(graph, examples):
    for node in [node for node in graph.graph.nodes if calls(node, "silu")]:
        with graph.graph.inserting_before(node):
            node.update_arg(0, graph.graph.call_function(steeper, node.args[:1]))
    graph.recompile()
    return graph


def decomposing(graph, examples):
    """A healthy backend whose arithmetic differs from eager's: Inductor's decompositions, unfused."""
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, examples)
