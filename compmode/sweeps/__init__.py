"""Goes looking for a bug, where a run sees only the inputs that a model happens to bring.

`kernels` is `compmode.sweep`: it judges the `variations` of one working call, and hands each failure to the
shrinker. `devices` is `compmode sweep`: it has workers run PyTorch's own `samples` of every op, and imports
no torch itself.

Invariants:

- A call that the golden rejects never reaches the device.
- What the kernel refuses, and what got no verdict, is counted apart and is never a pass.
"""
