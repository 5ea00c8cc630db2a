"""The entries of `op_db` whose results may differ from a plain run's."""

# They reach svdvals or eigvalsh, or a backward formula that asks whether a mode is active.
OTHER_PATH_UNDER_ANY_MODE = (
    *("linalg.svdvals", "linalg.eigvalsh", "linalg.cond", "linalg.norm", "linalg.matrix_norm", "norm.nuc"),
    *("prod", "masked.prod", "masked_fill"),
)

# Two plain runs differ: they return uninitialised memory, or, for lstsq, pass it to LAPACK as pivots.
UNREPEATABLE = (
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "linalg.lstsq", "linalg.lstsq.grad_oriented"),
)
