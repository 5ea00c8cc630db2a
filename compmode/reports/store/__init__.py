"""The SQLite file of a report folder, which several processes may write at once.

`schema` is a released format. `writing` adds one run; `reading` and `merging` give them as findings.
`last_op`, `journal` and `unwritten` are small files beside it, for what a run could not put there in time.
"""
