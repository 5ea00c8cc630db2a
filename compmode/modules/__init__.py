"""Finds the first wrong layer: between two implementations in one process, or between two recorded runs.

Both take one path:

1. A `trace` of module calls is built from the events of `session/tracer.py`, by `running` a model or by
   `loading` a recording.
2. `aligning` groups the calls that ran the same `rows`, and `joining` makes one call of several.
3. `pairing` pairs the calls, and `links` their tensors.
4. `differences` lists all that can be compared, and `gaps` measures each.
5. `verdicts` says which is beyond rounding, `causes` why, and `tokens` what that means for the log-probs.

`diffing` is `compmode diff --values`, which prints that. `comparing` is `compare_modules`, which also has a
golden for each pair that can be run again: a wide copy of the reference's module, with the candidate's
`weights`, on the candidate's inputs. It is cut at the pairs inside it (`cutting`): it is handed the
candidate's outputs of those, and must give their inputs. So each pair answers for its own code alone.
`judging` makes a run of it, and `ports` lets a model of another library take part.

Invariants:

- The reference is never run or changed, and the candidate is run once, on copies of the inputs.
- A pair that is only a guess cannot be a culprit if the pair around it is as right without it.
- What has no partner is judged as a part of the pair around it, and is listed.
"""
