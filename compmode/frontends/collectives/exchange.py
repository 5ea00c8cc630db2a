"""One rank's part in the check of one collective."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from compmode.compat import dispatch
from compmode.frontends.collectives import parcels
from compmode.frontends.collectives.channel import Channel
from compmode.frontends.collectives.forms import Collective
from compmode.frontends.collectives.goldens import Share
from compmode.frontends.collectives.launching import Launch
from compmode.judge.case import NoVerdict
from compmode.printing import first_line


class Exchange:
    """Call `run`, then `shares` if a verdict is wanted, and `close` in any case."""

    def __init__(self, collective: Collective, channel: Channel, limit: float) -> None:
        self.launch: Launch | None = None
        self.is_over = False  # if not, the backend may still be writing the buffers
        self._collective, self._channel, self._limit = collective, channel, limit
        self._key = f"{channel.number()}/{collective.kind}"
        self._has_lock = self._arrived = self._owes_parcel = False
        self._problem = ""
        self._parcel: torch.Tensor | None = None
        self._shares: dict[int, Share] | None = None

    def run(self, start: Callable[[], Launch]) -> Launch:
        """Starts the collective. Waits for it only if its caller will, or if every rank has started it."""
        __tracebackhide__ = True
        self._guarded(self._arrive)
        try:
            self.launch = start()
        except Exception:
            self._fail("it raised an error")
            self._guarded(self._meet, lambda: True, 0.0)
            raise
        if self._collective.blocks:
            self._guarded(self._wait)
        # Gloo does the last part of these inside `wait`, so until then they never look complete.
        can_tell = self.launch.works and not self._collective.kind.startswith("reduce_scatter")
        is_over = (lambda: True) if self._collective.blocks else self.launch.is_over if can_tell else None
        self._guarded(self._meet, is_over, self._limit)
        if self._owes_parcel and not self._collective.blocks:
            self._guarded(self._wait)
        return self.launch

    def shares(self) -> dict[int, Share]:
        """Those of the other ranks."""
        if self._shares is None:
            received = self._swap(wanted=not self._problem)
            if self._problem:
                raise NoVerdict(self._problem)
            self._shares = {r: parcels.unpack(parcel, r, self._collective) for r, parcel in received.items()}
        return self._shares

    def close(self) -> None:
        try:
            with contextlib.suppress(NoVerdict), dispatch.on_host():
                self._swap(wanted=False)
        finally:
            if self._has_lock:
                self._channel.lock.release()

    def _guarded(self, action: Callable[..., None], *args: object) -> None:
        try:
            with dispatch.on_host():
                action(*args)
        except Exception as error:  # whatever goes wrong in checking, the model goes on
            self._fail(f"checking it raised {first_line(error)}")

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        with dispatch.on_host():
            self._parcel = parcels.complaint(problem)

    def _arrive(self) -> None:
        channel = self._channel
        self._has_lock = channel.lock.acquire(blocking=False)
        try:
            if channel.broken or not self._has_lock:
                self._problem = channel.broken or "another thread was in a collective of the same group"
                return
            self._parcel = parcels.pack(self._collective)
            channel.arrive(self._key)
            self._arrived = True
        finally:
            if not self._arrived:
                channel.refuse(self._key)

    def _meet(self, is_over: Callable[[], bool] | None, limit: float) -> None:
        if self._arrived:
            call = (self._collective.kind, *(tensor.shape for tensor in self._collective.inputs))
            missed = self._channel.meet(self._key, call, is_over, limit)
            self._owes_parcel, self._problem = not missed, self._problem or missed

    def _wait(self) -> None:
        assert self.launch is not None
        try:
            self.launch.wait()
        except Exception as error:
            self._fail(f"the backend raised {first_line(error)}")
        else:
            self.is_over = True

    def _swap(self, wanted: bool) -> dict[int, torch.Tensor]:
        if not self._owes_parcel:
            return {}
        self._owes_parcel = False
        assert self._parcel is not None
        parcel, self._parcel = self._parcel, None
        return self._channel.swap(self._key, parcel, wanted, self._limit)
