"""Every case that the judge answers to, as rows of a kernel, its golden, its inputs and the right grades.

`python -m benchmarks.corpus` grades the rows. With `--rules` it switches off each of the judge's rules in
turn, and lists the rows that change: a rule that changes none should be deleted. A new false alarm or miss
becomes a row in `findings` before the judge is changed for it. All labels are model-labelled.
"""
