"""The SQLite file of a report folder, which several processes may write at once.

`schema` is a released format. `writing` adds one run; `reading` and `merging` give them as findings.
"""
