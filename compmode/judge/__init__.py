"""Tensors in, verdict out: can rounding explain how the device's output differs from its golden?

`case` has what the judge is given and what it answers. Start at `rounding.judge`, which goes from cheap tests
to dear ones:

1. The form must be right, and NaN and infinity must stand where the golden's do (`case`, `metrics`).
2. An output within one ULP, or within the op's noise lower bounds, passes (`rounding`).
3. Otherwise four tests hold the error against an estimate of the noise (`noise_estimate`). That comes from
   `closed_forms` for sums and attention, and else from runs of the golden with each sub-op rounded
   (`jitter`), after one plain run has shown what kind of function it is (`golden_profile`).
4. `grades` asks the same of a careful kernel's arithmetic, of other algorithms and of the device's traits,
   and so calls the output right, imprecise or wrong.

A large call takes steps 3 and 4 a few rows at a time (`blocks`).
`checksums` can pass a large product with no golden at all.
`checkers` has the fixed thresholds and applies a user checker. `drift` measures the global level's error.

Invariants:

- No I/O and no state. Random draws come from private generators with fixed seeds, so a case has one verdict.
- A cheap test can only pass an output, and but for checksums only one that the full tests would pass.
- A golden that varies by itself gives `NoVerdict`, since its spread would excuse any error.
- What is known of a particular op comes from its `OpInfo`.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
