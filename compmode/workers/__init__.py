"""Processes for work that may crash or hang, such as a runtime's or a device's, so that it costs one result.

The parent holds a `process.Worker`. The child runs `serving`, and `wire` carries the messages between them.
Nothing here imports torch.
"""
