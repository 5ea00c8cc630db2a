"""Judges a whole model or graph as one op: `verify`, and what `graphs` builds on.

The reference runs once, plainly, while its ATen ops are put on a tape. The golden is that tape played wider
on the CPU, as often as the judge likes. So nothing is done to the user's model, whatever it keeps, casts or
writes, and its backward is only more tape.

Invariants:

- Both models start from the same inputs, attributes and random state. Afterwards all is as one plain call of
  the reference leaves it.
- A tape that would not do what the run did has a `gap`, and is never played. A value with no golden gets a
  plain bound and a warning, or raises `Unverified`; it never just passes.
- The judge's failure stands only if the reference's own output passes against the same tape.
- A verdict depends on the arguments alone. Each check has a quiet session of its own, which no run hears of.

Start at `verifying.verify`. `running` runs the two models, with `snapshots` of their state, while `recording`
fills the `tape`. `comparing` then pairs their values and submits them.
"""
