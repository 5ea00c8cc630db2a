"""The libraries that compmode supports, each as one folder with one `BACKEND`.

That is a `compmode.Backend`, as a vendor's own package has, and `core/backend.py` finds both kinds alike. A
backend says how to read the library's tensors, and turns the library's ops into `Call`s.

Invariants:

- Nothing below this package depends on it. A folder is imported only once its library has been.
- Every patch is undone when the last run, or the `instrument` that asked for it, ends.
- An op with no golden for its arguments is listed as unchecked. Code that cannot be seen into, such as a
  trace or a compiled function, raises `FastDispatchError`.
- What a library does inside one of its ops is part of that op: see `as_one_op`.

Start at `triton/`, the smallest. `arrays/` is no backend, but what `jax/` and `mlx/` share.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch  # first, as the start-up hook loads these modules when torch arrives

from compmode.compat import dispatch
from compmode.core import tree


def as_one_op(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function as if inside an op, so that no op that it calls is checked or counted."""
    __tracebackhide__ = True
    before, dispatch.thread.inside_op = dispatch.thread.inside_op, True
    try:
        return function(*args, **kwargs)
    finally:
        dispatch.thread.inside_op = before


def on_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return tree.replace(
        nested, torch.is_tensor, lambda _, leaf: change(leaf) if torch.is_tensor(leaf) else leaf
    )
