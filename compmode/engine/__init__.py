"""Runs a described call, runs its goldens, and records the verdicts."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
