"""Reproducers: one failed call as a pytest file, and its shrinking."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
