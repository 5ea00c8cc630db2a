"""Writes one failed call as a pytest file, with its tensors beside it in safetensors.

`case` gathers the call, `encoding` stores it, and `script` writes the test, into which `runtime` is pasted so
that it needs no compmode. Start at `writing`, which keeps to the budget. The files are a released format:
`names` keeps private names out of new ones, and `migration` updates the names in those of earlier releases.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
