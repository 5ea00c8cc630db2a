"""What the sweep of `op_db` is known to find. `tests/acceptance/test_op_db.py` shows each inaccuracy."""

INACCURATE = {
    "bfloat16": {
        "matrix_exp": "it gives NaN or junk for ordinary matrices",
        "nn.functional.grid_sample": "it works out positions and bicubic weights in bfloat16",
        "grid_sampler_2d": "the same kernel",
        "nn.functional.conv_transpose3d": "it adds the overlapping windows in bfloat16",
    },
}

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
