"""One run: which calls to check, and what to do with each verdict.

Front ends hand a `Call` to `session.Session`, and never count, log or store by themselves. `selection` says
what the options mean for it. `checking` takes it through `capture` and `checks`, and `bookkeeping` counts and
logs the verdict and passes it to the report. `failures` adds the diagnosis and the reproducer.

The op runs exactly once, and whatever goes wrong in checking it, the program goes on and the call is listed
as unchecked. `state` knows which run a thread or task belongs to.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
