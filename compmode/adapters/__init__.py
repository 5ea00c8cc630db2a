"""All knowledge of tensor types: their values, formats, storage and lifetime."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
