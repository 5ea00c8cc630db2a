"""The third group, whose kernels are in neither half nor in the first set."""
