"""Faults for any device, planted beneath a run as a wrong kernel would be."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Replaced(TorchDispatchMode):
    """The program's calls of `op` run `kernel`. Goldens do not, as they run under no mode."""

    def __init__(self, op, kernel):
        super().__init__()
        self.op, self.kernel = op, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is self.op else func)(*args, **(kwargs or {}))


def cpu_bug(name, spoil):
    """A bug in PyTorch's own CPU kernel, which goldens meet too."""
    return kernel_bug("CPU", name, spoil)


@contextlib.contextmanager
def kernel_bug(key, name, spoil):
    """A bug in the kernel for that dispatch key. `spoil` gets its result and arguments."""
    original = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys, *args, **kwargs):
        return spoil(original.call_boxed(keys, *args, **kwargs), *args)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, key, with_keyset=True)
        yield


def assert_blamed_if_inaccurate(run, result, careful, exact, times, listed_in="culprits"):
    """For a flaw in someone else's kernel, which another version or processor may lack.

    It is there if `result` errs `times` as much as a `careful` kernel's, and gone if about as much.
    """
    error, least = ((torch.as_tensor(x).double() - torch.as_tensor(exact)).norm() for x in (result, careful))
    assert run.checked
    if not error < times * least:
        assert getattr(run, listed_in), run.summary()
    elif error < 1.3 * least:
        assert run.ok, run.summary()
