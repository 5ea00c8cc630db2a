"""Notices a program's ops, and describes each to its run as a `Call`. Nothing here judges, counts or logs.

`context` and `process` start a run, by way of `lifetime`, and `guard` refuses what it cannot see. PyTorch's
ops arrive in `aten_mode`, a dispatch mode, and `aten_calls` describes them. A user's op is wrapped by
`decorators` or `instrumenting`, and `operations` describes its calls. `collectives` has `torch.distributed`.

Only the outermost op is a call, and with no run open a wrapped op is the bare function.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
