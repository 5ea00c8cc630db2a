"""A top-level module once installed. `compmode.pth` imports it if a variable asks for the mode.

PYTEST_DONT_REWRITE: it is imported before pytest is.
"""

import sys
from typing import Any


class _RaiseOnTorch:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "torch":
            raise self._error


try:
    import compmode  # noqa: F401
except Exception as error:
    # Python would only print an error raised here, and then run the script unchecked.
    for name in [name for name in sys.modules if name.partition(".")[0] == "compmode"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _RaiseOnTorch(error))
