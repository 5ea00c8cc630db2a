"""Checks JAX's eager ops one by one, and a jitted function as one op."""

import jax
import jax.numpy as jnp

import compmode
import golden


@compmode.operation(golden=lambda x, weight: golden.gelu(x @ weight, "tanh"))
@jax.jit
def layer(x, weight):
    return jax.nn.gelu(x @ weight)


x, weight = jax.random.normal(jax.random.key(0), (2, 64, 64), jnp.bfloat16)

with compmode.instrument(jax), compmode.comparison_mode() as run:
    jax.nn.softmax(layer(x / 8, weight) @ weight.T / 8).argmax(-1)

assert run.ok
