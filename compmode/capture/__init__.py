"""Copies a live call to the host, or to `golden_device`, as `placement` says.

A front end describes a `call.Call`. `capturing.Capture` reads its inputs before it runs and its outputs
after, and gives the `CapturedCall` that `checks` judges. Then it stores each output's outcome.

`shadows` has an entry for each live storage: a `mirror` of the values that were last seen there, and the
global golden beside it. Every input is read again for every call, so a change that no op explains is noticed.
Only `weights` are read less often.
`damage` finds what the op itself changed though it may not. `location` says where in the program a call is.

Nothing here changes a device tensor, except `repairing`, on request, and the mark of `allocations`.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
