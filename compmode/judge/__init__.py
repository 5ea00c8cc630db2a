"""Tensors in, verdict out: can rounding explain how the device's output differs from its golden?

`case` has what the judge is given and what it answers. Start at `rounding.judge`:

1. The form must be right, and NaN and infinity must stand where the golden's do (`case`, `metrics`).
2. The `screen` passes an output that is within one ULP, or within a lower bound on its op's noise.
3. Otherwise `grades` tries an ordered list of candidates, each a way in which a right kernel may round.
   `noise` estimates how far one moves each element: from closed forms (`sums`), or by running the golden with
   `stochastic` rounding. `significance` is the one test of an error against such a noise.
4. The first candidate that explains the error gives the reason, and the error's size gives the grade.

A large call takes steps 3 and 4 on only some `rows`. `golden_profile` says what kind of function a golden is.
`checksums` can pass a large product with no golden at all.
`checkers` has the fixed thresholds and applies a user checker. `drift` measures the global level's error.

Invariants:

- No I/O and no state. Random draws come from private generators with fixed seeds, so a case has one verdict.
- The screen can only pass an output, and only one that the full test would pass.
- A golden that varies by itself gives `NoVerdict`, since its spread would excuse any error.
- What is known of a particular op comes from its `OpInfo`.
- A rule stays only if some row of `benchmarks.corpus` changes without it.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
