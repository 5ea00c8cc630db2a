"""Decides whether `torch.compile` regions are compiled. Left alone, Dynamo may run them eagerly, unasked."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from compmode.errors import UncheckedError

_NO_LIMIT = 1 << 30
_stance: Callable[..., contextlib.AbstractContextManager[Any]] = torch.compiler.set_stance


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Has `torch.compile` regions run as plain PyTorch."""
    return _stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def compiled() -> Iterator[None]:
    """Has them compiled, whatever the stance, the limits and earlier failures. Cached code is still used."""
    from torch._dynamo import config, eval_frame, exc

    suppressed = config.suppress_errors
    settings = config.patch(
        recompile_limit=_NO_LIMIT,
        accumulated_recompile_limit=_NO_LIMIT,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
        disable=False,
    )
    _forget_what_was_given_up()
    try:
        with settings, _stance("default", force_backend=eval_frame._stance.backend):
            yield
    except exc.FailOnRecompileLimitHit as error:
        raise UncheckedError(
            "the compiled model was not checked: it has reached the recompile_limit given to torch.compile, "
            "and would run eagerly. Raise that limit, or call torch.compiler.reset() first"
        ) from error
    except exc.TorchDynamoException as error:
        if not suppressed:
            raise
        raise UncheckedError(
            "the compiled model was not checked: it fails to compile, and with suppress_errors would run "
            f"eagerly. Fix this error: {str(error).strip().partition(os.linesep * 2)[0]}"
        ) from error


def _forget_what_was_given_up() -> None:
    """Dynamo marks a function that hit a limit or an error, and never looks at it again."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._dynamo.convert_frame import input_codes

    for seen in list(input_codes.seen):
        if (code := seen()) is not None:
            set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT))


def obstacle() -> str:
    """What keeps `torch.compile` from compiling and cannot be lifted here, with its cure."""
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 switches torch.compile off. Unset it"
    for mode in _get_current_dispatch_mode_stack():
        if not mode.is_infra_mode() and not mode.ignore_compile_internals():
            return f"torch.compile runs eagerly under a {type(mode).__name__}. Call verify outside it"
    return ""
