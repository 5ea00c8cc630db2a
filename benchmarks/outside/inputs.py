"""Arguments like those that a model gives its kernels. `draw.values` has a few outlier channels."""

import torch

VOCABULARY = 1000
EPS = 1e-6


def activations(draw):
    return (draw.normal(12, 344, std=2),)


def gate_and_up(draw):
    return *activations(draw), draw.normal(12, 344)


def hidden(draw):
    """A residual stream, whose first token has a massive activation."""
    x = draw.values(2, 12, 384)
    x[:, 0, 7] = 1500
    return x


def hidden_and_weight(draw):
    return hidden(draw), draw.normal(384, mean=1, std=0.2)


def hidden_and_offset_weight(draw):
    return hidden(draw), draw.normal(384, std=0.2)


def features(draw):
    """Far from centred, as raw features are."""
    return draw.normal(24, 384, mean=10), draw.normal(384, mean=1, std=0.2), draw.normal(384, std=0.1)


def images(draw):
    return draw.normal(2, 12, 10, 10, mean=2), draw.normal(12, mean=1, std=0.2), draw.normal(12, std=0.1)


def logits(draw):
    return (draw.normal(12, VOCABULARY, std=3),)


def labels(draw, *shape):
    drawn = draw.integers(0, VOCABULARY, *shape)
    drawn[..., :2] = -100
    return drawn


def logits_and_labels(draw):
    return *logits(draw), labels(draw, 12)


def student_and_teacher(draw):
    """Log-probabilities of two models that mostly agree."""
    teacher = logits(draw)[0].double()
    student = teacher + draw.normal(*teacher.shape, std=0.3)
    return student.log_softmax(-1).to(draw.dtype), teacher.log_softmax(-1).to(draw.dtype)


def query_key_value(draw, key_heads=4):
    return tuple(draw.normal(1, heads, 48, 32, std=1.5) for heads in (4, key_heads, key_heads))


def rotary(draw):
    """Queries, keys, and the cosine and sine of each pair's angle, some way into a sequence."""
    angles = torch.arange(500, 516).double()[None, :, None] * 10000 ** -(torch.arange(32) / 32)
    q, k = draw.normal(1, 4, 16, 64), draw.normal(1, 2, 16, 64)
    return q, k, angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)
