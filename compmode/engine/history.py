"""What the global level remembers of how a tensor came to be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from compmode import formats
from compmode.formats import Format


@dataclass(frozen=True)
class History:
    format: Format = formats.EXACT  # the narrowest that rounded since the shadow was seeded
    culprit: str = ""  # the first failed call that fed it
    unjudged: bool = False  # a call with no local verdict fed it
    drift: float = 0.0
    amplifiers: tuple[tuple[float, str], ...] = ()  # the calls that multiplied the drift most

    def reseeded(self) -> History:
        """The drift starts again from nothing, but the values still descend from the culprit."""
        return History(culprit=self.culprit) if self.culprit else CLEAN


CLEAN = History()


def merge(histories: Iterable[History]) -> History:
    eventful = [history for history in histories if history is not CLEAN]
    if len(eventful) <= 1:
        return eventful[0] if eventful else CLEAN
    most_drifted = max(eventful, key=lambda history: history.drift)
    return History(
        formats.narrowest(history.format for history in eventful),
        next((history.culprit for history in eventful if history.culprit), ""),
        any(history.unjudged for history in eventful),
        most_drifted.drift,
        most_drifted.amplifiers,
    )
