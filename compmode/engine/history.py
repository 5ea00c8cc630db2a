"""What the global level remembers of how a tensor came to be."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from compmode import formats
from compmode.formats import Format


class History(NamedTuple):
    format: Format = formats.EXACT  # the narrowest that rounded since the shadow was seeded
    culprit: str = ""  # the first failed call that fed it
    unjudged: bool = False  # a call with no local verdict fed it
    drift: float = 0.0
    amplifiers: tuple[tuple[float, str], ...] = ()  # the calls that multiplied the drift most

    def reseeded(self) -> History:
        """The drift starts again from nothing, but the values still descend from the culprit."""
        return History(culprit=self.culprit) if self.culprit else CLEAN


CLEAN = History()


def joined(first: History, second: History) -> History:
    if first is CLEAN or second is CLEAN:
        return second if first is CLEAN else first
    most_drifted = second if second.drift > first.drift else first
    return History(
        formats.narrowest((first.format, second.format)),
        first.culprit or second.culprit,
        first.unjudged or second.unjudged,
        most_drifted.drift,
        most_drifted.amplifiers,
    )


def merge(histories: Iterable[History]) -> History:
    return functools.reduce(joined, histories, CLEAN)
