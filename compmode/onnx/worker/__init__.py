"""What runs inside a worker process. Nothing here imports torch.

A runtime may crash or hang, so it never runs in the user's process. Start at `serving`.
`runtimes` loads and runs a model on each, and `corrections` mends ONNX's own reference.
"""
