"""Finds a real fault: on the CPU, MLX 0.32 sums a bfloat16 softmax in bfloat16."""

import mlx.core as mx

import compmode

x = mx.random.normal((4, 64)).astype(mx.bfloat16)
weight = mx.random.normal((64, 4096), scale=0.1).astype(mx.bfloat16)

with compmode.instrument(mx), compmode.comparison_mode() as run:
    logits = x @ weight
    mx.softmax(logits, axis=-1, precise=True)
    mx.softmax(logits, axis=-1)

print([culprit.op for culprit in run.culprits])
