"""What is special about particular ATen ops, kept apart from the engine."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
