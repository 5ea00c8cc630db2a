"""Runs the goldens of a captured call, and gives its verdict.

`captured.CapturedCall` is all that this package knows of a call: host tensors and plain data. Nothing here
touches a device, counts or logs, so a pickled call gets the same verdict in a process that has no device.

Start at `levels.Check`. It asks `local_level` whether the outputs are right for the device's own inputs, by
any variant of the golden, and `global_level` how far they are from the golden of earlier goldens. `runner`
runs a variant and pairs its results with the outputs. The variants come from `aten_goldens` and
`user_goldens`, under `guards` that keep them off the device and away from the random state.

`plan` is the same check for a small call like one that passed, with all that depends only on dtypes cached.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
