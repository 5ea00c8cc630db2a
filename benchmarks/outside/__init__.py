"""Kernels that other people wrote, and one-line mutants of them, for scoring compmode and the usual rules.

Run `python -m benchmarks.outside`. The libraries are imported, and none of their code is copied. The choice
of kernels, inputs and mutants is model-labelled, and was made without regard to any rule's verdicts.

A case is a kernel in one dtype, with its backward if it has one of its own. Its golden is the library's own
reference, or the torch op that it stands in for. A kernel as it is released is healthy.

A mutant is a healthy case, its twin, with one line of the library's source replaced at run time. It counts
if, on some output or gradient,

- its shape or dtype is not the twin's, or it has NaN or an infinity in another place; or
- its L2 error against a float64 run of the reference is at least 4 times the twin's, and at least 4 times
  that of rounding the float64 result once to the output's dtype.

Other mutants are dropped, and their number is printed.

Each kernel belongs to part `a` or `b`, which are of similar make-up. Develop on `a`, and hold `b` out.

`fields` has a second set, which `--set` selects.
"""
