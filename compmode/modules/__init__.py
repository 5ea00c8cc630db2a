"""Finds the first wrong layer: between two implementations in one process, or between two recorded runs.

Both begin with two lists of module `calls`, which `pairing` matches by names, weights, values and order.

`comparing` is `compare_modules`. `tracing` runs the candidate once, and a wide copy of the reference. The
golden of a pair is the reference's module on the candidate's inputs, cut at the pairs inside it (`cutting`):
it is handed the candidate's outputs of those, and must give their inputs. So each pair answers for its own
code alone. `judging` gives the verdicts, and `weights` says how a wrong pair's weights differ.

`diffing` is `compmode diff --values`, on what `recorded` reads. It has no golden, and holds each
difference against the earlier ones.

Invariants:

- The reference is never run or changed, and the candidate is run once, on copies of the inputs.
- A pair that is only a guess cannot be a culprit if the pair around it is as right without it.
- What has no partner is judged as a part of the pair around it, and is listed.
"""
