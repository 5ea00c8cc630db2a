"""Narrows a failure of a graph to the nodes that cause it. It knows neither fx nor ONNX.

A front end gives a `Graph`, and a probe that runs any set of its nodes and gives an `Answer`. The set may
have gaps and need not be connected. The probe feeds it golden values, and exposes only the values that the
rest of the graph uses.

Invariants:

- Sound: each failure's nodes were run, just those, and failed in that way each time that they were run.
- The same failure is kept. A mismatch shrinks only to a mismatch, and a crash only to a crash with its
  signature. Another failure met on the way is narrowed, and reported, by itself.
- A set that answers differently when run again is reported as flaky, and is not shrunk any further.
- `Failure.minimal` means that the group was run without each of its nodes (for a block, without each end),
  and passed.
- "No verdict" is never a pass. `Result.unchecked` has each node that was neither blamed nor part of a run
  that passed, with the reason.

A larger set can hide the fault of a smaller one, so no pass is inferred from another; passes only steer.
`auto` ends by running every node apart from its neighbours, where nothing hides it. It can still miss a
fusion whose error is hidden in every set that was run, and one that overlaps two other groups.
"""

from compmode.search.graph import Graph
from compmode.search.ledger import Answer, Failure, Probe, Progress, Result
from compmode.search.methods import METHODS, search

__all__ = ["METHODS", "Answer", "Failure", "Graph", "Probe", "Progress", "Result", "search"]
