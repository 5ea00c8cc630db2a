"""Describes a taped run to the engine, as one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compmode.capture.call import Call
from compmode.checks.captured import Args, Context, Kwargs, Variant
from compmode.core import formats
from compmode.core.formats import Format
from compmode.frontends import backend_flags
from compmode.verification.playing import Player
from compmode.verification.tape import Tape, Window

OTHER_DRAWS = (
    "it draws random numbers, and the compiled code draws other ones. Call eval(), or have the compiler use "
    "PyTorch's generator (for Inductor: torch._inductor.config.fallback_random = True)"
)


def taped_call(
    name: str,
    tape: Tape,
    wanted: Sequence[Window],
    arrange: Callable[[Args, list[torch.Tensor]], Any],
    run: Callable[[], Any],
    computed_in: Callable[[Any], Format],
    all_narrow: bool = False,
) -> Call:
    """The call's arguments are the tape's sources. Given those and the wanted goldens, `arrange` lays the
    goldens out like the result of `run`.

    Float32 values count as float32 until they are narrowed or meet narrow ones, unless `all_narrow`.
    """
    player = Player(tape, wanted)

    def golden(args: Args, kwargs: Kwargs, context: Context) -> Any:
        return arrange(args, player.play(args, context.width))

    sources = [source.values for source in tape.sources]
    narrowest = formats.narrowest(window.memory.format for window in wanted)
    if narrowest is not formats.EXACT and not all_narrow:
        # Given no narrow argument, the judge would take every argument to be narrowed at once.
        sources.append(torch.zeros(0, dtype=getattr(torch, narrowest.name), device="cpu"))
    device = next((values.device.type for values in sources if not values.is_cpu), "cpu")
    return Call(
        name,
        sources,
        {},
        run,
        (Variant(golden, pure=True),),
        computed_in=computed_in,
        backend=functools.partial(backend_flags.for_kernel, device, None),
    )
