"""Faulty and healthy kernels, for scoring any rule that compares a kernel with its golden.

Run `python -m benchmarks.zoo`. The kernels and their labels are model-written, and no label comes from a
rule under test.

A healthy kernel meets only the value ranges in which its intermediates neither overflow nor underflow.

A faulty kernel has a twin, the same code without the fault, and a trial counts only if the fault shows on
its inputs: the two must leave different results, in their outputs or in their arguments. Different means

- another shape or dtype, or NaN or an infinity in another place;
- for an op with one right answer (data movement, integers, rounding), any other value;
- for a quantizer's codes, a code more than two from the twin's, or over a quarter of them changed;
- for other floats, an element that is off by more than 8 rounding steps of the dtype, and by more than 3
  times what the twin moves when its inputs move to a neighbouring number. The second clause keeps out
  differences that cancellation makes look large. Both sizes are floored by their RMS over the row.

Inputs on which a fault does not show are dropped and drawn again, up to four draws in all.
"""

from .families import KERNELS
from .kernel import Kernel, Kind, Trial
from .rules import flagged_by_compmode
from .sampling import trials

__all__ = ["KERNELS", "Kernel", "Kind", "Trial", "flagged_by_compmode", "trials"]
