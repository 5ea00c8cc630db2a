"""Records programs in the current folder, and compares them with the command."""

import contextlib
import io

import compmode
from compmode.cli import main


def record(folder, work, **options):
    with compmode.comparison_mode(**{"record": True, "report": folder, "devices": ()} | options) as run:
        work()
    return run


def diff(first="a", second="b"):
    """The exit status, and all that was printed."""
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return main(["diff", "--values", first, second]), said.getvalue()


def compared(first, second, **options):
    record("a", first, **options)
    record("b", second, **options)
    return diff()
