"""Says what a failed output looks like. Each hypothesis is tested against the data before it is stated."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
