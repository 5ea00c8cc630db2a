"""Front ends describe op calls to the engine. They never compare, log or store."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
