"""Reads and writes tensors of any type, so that the engine need know none of them.

`registry.py` finds the `TensorAdapter` for a value: the user's, else a backend's, else one of those here, for
torch, NumPy and DLPack. Start there.

Invariants:

- A value that is read loses nothing, and may share its tensor's memory. Whoever keeps it copies it.
- Reading leaves no trace: no version counter moves, and no storage counts as handed out.
- A tensor that cannot be read raises, and its op is unchecked. So does one whose backend failed to load,
  even if it speaks DLPack, since its number format is then unknown.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
