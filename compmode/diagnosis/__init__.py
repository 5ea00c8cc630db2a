"""Says what a failed output looks like, and names a cause only where one predicts it.

A hypothesis is a candidate for the device's output, which `Evidence.is_explained_by` holds against that
element by element. There are two kinds.

- A *description* is made from the golden's values (`patterns`, `places`): scaled, shifted, zeros in a tile.
  It says what the output is, and nothing of why.
- A *mechanism* is the golden run again with one mistake in it: in its arguments (`arguments`), or in one of
  its steps (`steps`, `rivals`). These runs give kernels arguments that nobody gave, so they are handed to
  the caller as tasks, to be run where a crash does no harm.

`hypotheses` tries them all, and decides what may be said when several hold.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
