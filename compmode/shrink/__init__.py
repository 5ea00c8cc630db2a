"""`compmode shrink`: replays a reproducer with smaller shapes and simpler values, and finds its trigger.

Start at `shrinking`. A change is kept only if `replaying` gives the same failure, and is tried on the CPU
first, since a bad shape can take a device down. `reshaping` makes the candidates.
"""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
