"""Runs other people's tests plainly and in a run on the healthy CPU, and counts what the run changed.

`__main__` starts one pytest process for each suite, in which `plugin` runs the tests. `scoring` counts them.
`libraries` gets two libraries' suites, and `crossing` is our own.
"""
