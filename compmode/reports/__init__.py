"""Turns records into logs, summaries and files. It imports no torch, and knows nothing of tensors.

During a run, `tally` counts, `log` and `summary` speak, and `recorder` feeds the SQLite file in `store`
from a thread of its own. Afterwards `store` reads that back as `findings`, from which `terminal`, `exports`,
`diff` and `page` make their views. A report that cannot be written never stops the program.
"""
