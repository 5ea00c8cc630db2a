"""Says what a failed output looks like, and names a cause only where one predicts it.

A hypothesis is a candidate for the device's output, which `Evidence.is_explained_by` holds against that
element by element. There are two kinds.

- A *description* is made from the golden's values (`patterns`, `places`): scaled, shifted, zeros in a tile.
  It says what the output is, and nothing of why.
- A *mechanism* is the golden run again with one mistake in it: in its arguments (`arguments`), or in one of
  its sub-ops (`sub_ops`, `known_bugs`). These runs give kernels arguments that nobody gave, so they are
  run where a crash does no harm.

Start at `explaining`, which tries them all and decides what may be said when several hold. A diagnosis runs
only on a failure, and never changes the verdict.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
