"""Says which differences are beyond rounding. docs/recordings.md gives the reasons for its terms.

With no golden, a difference is held against those that fed it. Each tensor has an owner, the pair whose own
code made it: an inner module's input is made by the module around it, and in backward all runs the other way.
"""

from __future__ import annotations

import math
from collections import defaultdict

from torch import Tensor

from compmode.core import formats
from compmode.modules import ties
from compmode.modules.aligning import Group
from compmode.modules.differences import Compared, Difference
from compmode.modules.links import NEAR
from compmode.modules.pairing import Pair
from compmode.reports.summary import count

_GAIN, _KINKS = 10.0, 2.0
_NARROW_ULPS, _WIDE_ULPS = 3, 128
_ONE_SWAP = 2
_FURTHER = 1.8


def allowance(fed: float, format: formats.Format) -> float:
    """The relative difference that rounding explains in the results of a module, given that of its inputs."""
    return _GAIN * fed + format.eps * (_NARROW_ULPS if format.bits < formats.FLOAT32.bits else _WIDE_ULPS)


def judge(found: Compared, format: formats.Format = formats.FLOAT64) -> None:
    """Fills in the verdict of each difference. Ops may compute in `format`, whatever their dtypes."""
    walk = _Walk(found, format)
    for difference in found.differences:
        walk.judge(difference)
    for group, (first_tie, reached) in walk.ties.items():
        rows = f"{count(int(reached.sum()), 'row')} of {len(group.rows):,}"
        said = f"{first_tie}, so {rows} are not judged past such a tie"
        (found.uncompared if 2 * reached.sum() > len(reached) else found.notes).append(said)
    far = (x for x in found.differences if x.is_beyond or (x.distance > NEAR and not x.is_excused))
    if (first := next(far, None)) and not first.is_beyond:
        found.uncompared.append(f"the runs have drifted too far apart to judge from {first.describe(NEAR)}")


class _Walk:
    """Goes through the differences in the order in which they were made."""

    def __init__(self, found: Compared, format: formats.Format) -> None:
        self._fed: dict[Pair | None, float] = {}
        self._fed_forward: defaultdict[Pair | None, float] = defaultdict(float)
        self._coarsest: defaultdict[Pair | None, formats.Format] = defaultdict(lambda: format)
        self._leaving: defaultdict[tuple[Pair, bool], list[Difference]] = defaultdict(list)
        self._at_optimizer: dict[tuple[str, int], Difference] = {}
        self._layers_given: defaultdict[tuple[int, int], list[Pair]] = defaultdict(list)  # by integer tensor
        for x in found.differences:
            if x.role == "input" and x.gap and x.gap.unequal and x.pair.ours.size and x.pair.inner:
                self._layers_given[x.identity].append(x.pair)
            if x.is_activation and not x.enters and x.gap:
                self._leaving[x.pair, x.is_gradient].append(x)
            elif x.role == "optimizer" and x.gap and not x.lost_in:
                self._at_optimizer[x.pair.ours.path, x.pair.ours.update] = x
        self._excused: set[tuple[int, int]] = set()  # tensors, by their ids
        self._passes_on: set[Pair] = set()  # modules with no weights that were given one of those
        self._reordered: set[Pair] = set()  # modules that hold the same weights in another order
        self._noisy: set[str] = set()  # modules whose weights' gradients were mostly noise
        self._has_trained = self._has_noise = False
        self._with_gradients = {x.group for x in found.differences if x.is_gradient}
        self.ties: dict[
            Group, tuple[str, Tensor]
        ] = {}  # the first in words, and the rows that all have reached

    def judge(self, x: Difference) -> None:
        owner, pair = x.owner, x.pair
        for each in (pair, pair.outer):
            self._coarsest[each] = formats.narrowest(
                (self._coarsest[each], x.gap.format if x.gap else formats.EXACT)
            )
        format = formats.narrowest((self._coarsest[owner], self._coarsest[pair]))
        x.fed = self._given(owner)
        if (
            x.is_gradient and owner
        ):  # it is a sum over all that took the tensor, some of them outside its owner
            x.fed = max(x.fed, self._given(owner.outer))
        x.allowed = allowance(x.fed, format)
        if x.is_gradient:  # a share of the values, as large as their difference, crosses a kink
            x.allowed += _KINKS * math.sqrt(self._fed_forward[owner])
        if x.gap and x.gap.unequal and x.gap.distance and x.fed and x.role == "output":
            self._look_for_ties(x)
        if x.group in self.ties:
            x.after_ties = self.ties[x.group][1]
        self._has_trained |= x.is_gradient
        x.is_update = x.role == "weights" and not x.is_gradient and self._has_trained
        x.is_beyond = bool(x.lost_in) or (x.distance > x.allowed and not _is_tipped(x))
        if x.is_update and self._has_noise:  # which Adam amplifies
            x.is_beyond &= pair.ours.path not in self._noisy and _moved_further(x)
        self._has_noise |= not (x.gap and x.gap.same_bits)
        if x.is_gradient and not x.is_activation and (x.gap is None or x.distance > NEAR):
            self._noisy.add(pair.ours.path)
        if x.is_excused or (
            x.distance > allowance(0.0, format) and not x.lost_in and self._is_convention(x, format)
        ):
            x.is_beyond, x.is_excused = False, True
        elif x.role != "final" and (x.is_activation or not x.is_gradient):
            taker = pair.outer if x.is_activation and not x.enters else pair
            before = self._fed.get(taker, 0.0) if x.is_activation and x.enters else self._given(taker)
            self._fed[taker] = max(before, x.distance)
            if not x.is_gradient:
                self._fed_forward[taker] = self._fed[taker]

    def _look_for_ties(self, x: Difference) -> None:
        """Like a generation that chose another token, a sequence is compared up to a tie.

        That needs all later tensors to have rows. A weight's gradient is a sum over all of them.
        """
        if not x.group.is_joined or x.group in self._with_gradients:
            return
        first, before = self.ties.get(x.group, ("", None))
        tipped = ties.tipped_rows(x, self._leaving[x.pair, False], before)
        if tipped is None:
            return
        x.is_excused = True
        self._excused.add(x.identity)
        if len(tipped):
            first = (
                first
                or f"rounding tipped a close choice of {x.pair.ours.name} at {x.group.rows[int(tipped[0])]}"
            )
            reached = ties.reached_by(x.group, tipped)
            self.ties[x.group] = first, reached if before is None else reached | before

    def _given(self, pair: Pair | None) -> float:
        """A pair none of whose inputs could be compared may have been given anything that its caller had."""
        while pair not in self._fed and pair is not None:
            pair = pair.outer
        return self._fed.get(pair, 0.0)

    def _is_convention(self, x: Difference, format: formats.Format) -> bool:
        """Whether the tensor differs on purpose: a partial sum, rows in another order, shifted positions."""
        assert x.gap is not None
        pair = x.pair
        if x.role == "weights" and not x.is_gradient and x.gap.sorted_distance <= format.eps:
            self._reordered.add(pair)
        if pair in self._reordered and x.gap.sorted_distance <= x.allowed:
            return True
        if x.is_gradient and not x.is_activation:  # an all-reduce may follow the backward pass
            taken = self._at_optimizer.get((pair.ours.path, pair.ours.update))
            return x.is_beyond and taken is not None and taken.distance <= x.allowed
        if x.role in ("buffers", "final") and self._has_trained:
            return False  # statistics that training writes matter only later, in evaluation
        is_passed_on = x.is_activation and (
            x.identity in self._excused or (x.role == "output" and pair in self._passes_on)
        )
        if not (is_passed_on or (x.is_beyond and self._has_no_effect(x, format))):
            return False
        self._excused.add(x.identity)
        if x.role == "input" and not pair.ours.size:
            self._passes_on.add(pair)
        return True

    def _has_no_effect(self, x: Difference, format: formats.Format) -> bool:
        assert x.gap is not None
        if (x.gap.distance <= NEAR and x.role != "buffers") or x.gap.distance == math.inf:
            return False  # a convention is never subtle, and an overflow is none even if it is clamped
        # A convention holds for a whole sequence, where a fault in the cached path begins after the prompt.
        first, begins = x.first_row(x.allowed), x.first_row(-1.0)
        if first and begins and first.position != begins.position and x.group.is_joined:
            return False
        # Other positions round the rotary angles otherwise, and that noise builds up through all the layers.
        limit = max(x.allowed, math.sqrt(format.eps)) if x.gap.unequal else x.allowed
        takers = [x.pair.outer, x.pair if x.enters or x.role == "buffers" else None]
        # A layer that is given other positions and still agrees clears them, whatever later layers do.
        takers += self._layers_given.get(x.identity, [])
        results = (self._leaving[pair, x.is_gradient] for pair in takers if pair)
        return any(each and all(y.gap and y.gap.distance <= limit for y in each) for each in results)


def _moved_further(x: Difference) -> bool:
    """A rank's slice of the weights need not move as far as the whole."""
    is_whole = x.gap is not None and not x.gap.is_split
    return is_whole and max(x.moved) > _FURTHER * min(x.moved) + x.allowed


def _is_tipped(x: Difference) -> bool:
    """Floats that differ a little can tip a few close choices."""
    if not x.fed or x.gap is None or (x.gap.format.bits and x.gap.unequal is None):
        return False
    unequal, total = x.gap.unequal or (0, 0)
    return unequal <= max(_ONE_SWAP, _KINKS * math.sqrt(x.fed) * total)
