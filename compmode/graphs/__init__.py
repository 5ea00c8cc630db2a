"""The fx front end: `minimize`, and `checked_backend` for `torch.compile`.

`minimize` gets one graph (`capturing`), cuts subgraphs out of it (`cutting`), and lets `search` choose which
the backend runs. Each is judged as `verify` judges a model. `checked_backend` (`checking`) submits each
compiled graph, and its backward, as one call of the current run. Its golden is an `eager_trace`.

Invariants:

- The caller's graph, inputs, buffers and random state are left as they were: runs of our own get copies, and
  so does a backend, which may change the graph that it is given.
- A subgraph is fed the values of one plain run, so an error in one node cannot make another look wrong.
- It exposes only what the rest of the graph uses, since one more output can undo the fusion that is wrong.
- Dynamo may not run a checked region eagerly, for a limit or an error: that would pass unseen.

Start at `minimizing.minimize`, or at `checking.CheckedGraph.run`.
"""
