INACCURATE = {}
OTHER_PATH_UNDER_ANY_MODE = ()
UNREPEATABLE = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
)
