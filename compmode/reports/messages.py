"""The text of one mismatch."""

from __future__ import annotations

import contextlib
import os
import shlex
import sysconfig
from pathlib import Path
from traceback import FrameSummary, StackSummary

from compmode import ranks
from compmode.records import Mismatch, Stats
from compmode.reports.plain import message, one_line

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_VERBS = {"corruption": "has a corrupted input", "crash": "crashed", "unsupported": "is not supported"}


def call_name(op: str, module: str, call: int) -> str:
    return f"{op} (call {call})" + (f" in {module}" if module else "")


def describe(mismatch: Mismatch) -> str:
    verb = _VERBS.get(mismatch.kind, "is wrong" if mismatch.level == "local" else "is off the golden run")
    verb += ranks.on(mismatch.rank)
    facts = [mismatch.level, f"call {mismatch.call}", f"step {mismatch.step}"]
    facts += ["downstream"] if mismatch.downstream else []
    lines = [
        f"{mismatch.op} {verb} ({', '.join(facts)})" + (f" in {mismatch.module}" if mismatch.module else "")
    ]
    lines += _source(mismatch.stack, "")
    lines += _source(mismatch.forward_stack, "forward: ")
    lines = list(map(one_line, lines))
    lines.append(_figures(mismatch.stats, mismatch.detail))
    lines += [mismatch.diagnosis] if mismatch.diagnosis else []
    lines += [f"reproduce: pytest {shown_path(mismatch.reproducer)}"] if mismatch.reproducer else []
    return message("\n  ".join(lines))


def shown_path(path: str | Path) -> str:
    """Relative if it is below the working folder, and quoted for a shell."""
    with contextlib.suppress(ValueError, OSError):
        path = Path(path).relative_to(Path.cwd())
    return one_line(shlex.quote(str(path)))


def _source(stack: StackSummary | None, prefix: str) -> list[str]:
    """The calling line and, if that is in an installed library, the user's own line that led there."""
    if not stack:
        return []
    lines = [prefix + _line(stack[-1])]
    own = next((frame for frame in reversed(stack) if not frame.filename.startswith(_LIBRARIES)), stack[-1])
    return lines if own is stack[-1] else [*lines, f"{prefix}from {_line(own)}"]


def _line(frame: FrameSummary) -> str:
    return f"{os.path.basename(frame.filename)}:{frame.lineno}  {frame.line or ''}".rstrip()


def _figures(stats: Stats, detail: str) -> str:
    if not stats.dtype:
        return detail
    name = "" if stats.output == "output" else f"{one_line(stats.output)}, "
    text = f"{name}{stats.dtype}{list(stats.shape)}: {detail}"
    if stats.worst_index is None:
        return text
    actual, golden = _apart(stats.actual, stats.golden)
    text += f"; worst at {list(stats.worst_index)}: {actual}, golden {golden}"
    return f"{text}, allowed ±{stats.allowance:.2g}" if stats.allowance else text


def _apart(first: complex | None, second: complex | None) -> tuple[str, str]:
    """Both numbers, with enough digits to show how they differ."""
    if isinstance(first, int) or first is None or second is None:
        return str(first), str(second)
    digits = next((n for n in range(2, 16) if f"{first:.{n}g}" != f"{second:.{n}g}"), 15) + 2
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
