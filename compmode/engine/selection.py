"""What the options say about one op in one module."""

from __future__ import annotations

from dataclasses import dataclass

from compmode import ranks
from compmode.config import patterns
from compmode.config.options import Options
from compmode.config.values import Known
from compmode.formats import Format
from compmode.judge import chosen
from compmode.judge.checkers import Checker

EXCLUDED = "left out by exclude"
NOT_INCLUDED = "left out by include"
ON_CPU = "run on the CPU by fallback"
OTHER_RANK = "left out by ranks"
NOT_SAMPLED = "left out by sample"
OUTSIDE_STEPS = "left out by steps"


@dataclass(frozen=True)
class Choice:
    left_out: str
    falls_back: bool
    precision: Format | None
    checker: Checker | None
    has_checker: bool  # it may be the rounding-aware one, chosen for this pattern
    known: Known | None
    required_by: tuple[str, ...]


class Selection:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._precisions = dict(options.precision)
        self._checkers = {pattern: chosen.resolve(choice) for pattern, choice in options.checker}
        self._known = {entry.pattern: entry for entry in options.known}
        self._patterns = {
            "include": options.include,
            "exclude": options.exclude,
            "precision": tuple(self._precisions),
            "checker": tuple(self._checkers),
            "known": tuple(self._known),
            "require": options.require,
            "fallback": options.fallback,
        }
        listed = (pattern for patterns in self._patterns.values() for pattern in patterns)
        self.has_patterns = bool(options.require) or any(pattern != "*" for pattern in listed)
        self._rank_may_matter, self._is_other_rank = bool(options.ranks), False
        self._last_step = -1, ""
        self._matched: set[tuple[str, str]] = set()
        self._choices: dict[tuple[str, str, str], Choice] = {}

    def skips(self, step: int) -> str:
        """Why `ranks` or `steps` leaves out every call of this step; "" if neither does."""
        if self._rank_may_matter and ranks.current() is not None:
            self._rank_may_matter, self._is_other_rank = False, ranks.is_left_out(self._options.ranks)
        if self._is_other_rank:
            return OTHER_RANK
        if step != self._last_step[0]:
            wanted = not self._options.steps or any(step in span for span in self._options.steps)
            self._last_step = step, "" if wanted else OUTSIDE_STEPS
        return self._last_step[1]

    def choose(self, op: str, module: str, caller: str = "") -> Choice:
        choice = self._choices.get((op, module, caller))
        if choice is None:
            choice = self._choices[op, module, caller] = self._choose(op, module, caller)
        return choice

    def _choose(self, op: str, *modules: str) -> Choice:
        hits = {option: patterns.matching(listed, op, *modules) for option, listed in self._patterns.items()}
        self._matched.update((option, pattern) for option, matched in hits.items() for pattern in matched)
        first = {option: matched[0] if matched else "" for option, matched in hits.items()}
        not_included = NOT_INCLUDED if self._options.include and not hits["include"] else ""
        return Choice(
            left_out=EXCLUDED if hits["exclude"] else not_included,
            falls_back=bool(hits["fallback"]),
            precision=self._precisions.get(first["precision"]),
            checker=self._checkers.get(first["checker"]),
            has_checker=bool(hits["checker"]),
            known=self._known.get(first["known"]),
            required_by=tuple(hits["require"]),
        )

    def unmatched(self) -> list[tuple[str, str]]:
        """(option, pattern) for each pattern that no call has matched."""
        listed = ((option, pattern) for option, patterns in self._patterns.items() for pattern in patterns)
        return [entry for entry in listed if entry not in self._matched and entry[1] != "*"]
