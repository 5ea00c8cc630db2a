"""Messages between a worker and its parent. Arrays go beside the pickle, as copying them into it is slow."""

from __future__ import annotations

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

_MOST_BYTES = 2**30  # macOS refuses 2 GB at once


def send(connection: Connection, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    blocks = [buffer.raw() for buffer in buffers]
    connection.send([len(block) for block in blocks])
    connection.send_bytes(pickled)
    for block in blocks:
        while block:
            block = block[os.write(connection.fileno(), block[:_MOST_BYTES]) :]


def receive(connection: Connection) -> Any:
    """Raises `EOFError` if the other side has gone."""
    buffers = [np.empty(size, np.uint8).data for size in connection.recv()]
    pickled = connection.recv_bytes()
    for rest in buffers:
        while rest:
            if not (count := os.readv(connection.fileno(), [rest[:_MOST_BYTES]])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(pickled, buffers=buffers)
