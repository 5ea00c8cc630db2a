"""Checks torch.distributed's collectives against a golden of all the ranks' inputs.

`semantics` reads each of PyTorch's forms into one `Collective`, and says what it should give. `calls` submits
that as one call. Meanwhile an `exchange` launches the real collective, and swaps the ranks' inputs over a
`channel` of our own. A group written in Python bypasses the dispatcher, so `python_groups` wraps its methods.

Invariants:

- The real collective is launched once, whatever the other ranks do and whatever goes wrong in checking.
- No rank waits for another past `collective_timeout`. If one is absent or late, all say so: it is unchecked.
- A rank that wants no verdict still gives its inputs.
- Nothing that comes from another rank is unpickled, and the user's groups keep their names and order.

Start at `calls.check`.
"""

from __future__ import annotations

from typing import Any

import torch

from compmode.capture.call import Once
from compmode.session.session import Session


def handle(session: Session, op: Once, device: torch.device | None) -> Any:
    """Runs the op. `device` is None if it is not the run's to check, as one inside a wrapped op is not.

    No filter of steps, ranks or samples may come first: a rank that wants no verdict still gives its inputs.
    """
    __tracebackhide__ = True
    from compmode.frontends.collectives import calls  # some builds of torch have no torch.distributed

    return calls.handle(session, op, device)
