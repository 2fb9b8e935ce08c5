"""Keeps a copy of `rollout.state` with interpose, so that a rollout can outlive its worker."""

from __future__ import annotations

import base64
import io
import pickle
import weakref
from typing import Any

from ._events import JSON

# A state is copied after every handler, so a large one would cost more than the handlers do.
MAX_COPY = 256 << 10


class _TooLarge(Exception):
    pass


class _Copy(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_COPY:
            raise _TooLarge
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # These pickle, but the copy is not the thing: a temporary folder, say, goes when its owner does.
        if hasattr(type(value), "__del__") or type(value) in (object, weakref.finalize):
            raise pickle.PicklingError
        return NotImplemented


class State:
    """One rollout's state, and what interpose has of it."""

    def __init__(self, values: dict[Any, Any], copy: str | None) -> None:
        """Fill `values` from the copy that an earlier worker gave, if there is one."""
        self._values = values
        self._copy = base64.b64decode(copy) if copy else b""
        self._too_large = False
        self.only_here = False
        """Whether the state would be lost with this process."""
        self.lost = ""
        """Why no handler may run for this rollout, if so."""
        try:
            values.update(pickle.loads(self._copy) if copy else {})
        except BaseException as error:
            self.lost = f"the rollout's state was lost: a new worker cannot read it: {type(error).__name__}: {error}"

    def save(self) -> JSON:
        """What an answer has to say of the state."""
        nothing_to_say = not (self._values or self._copy or self.only_here)
        if nothing_to_say or self.lost:
            return {}
        copy = self._pickled() if self._values else b""
        self.only_here = copy is None
        if copy is None:
            return {"stateful": True}
        if copy == self._copy:
            return {}
        self._copy = copy
        return {"state": base64.b64encode(copy).decode()}

    def _pickled(self) -> bytes | None:
        if self._too_large:
            return None
        copy = _Copy()
        try:
            _Pickler(copy).dump(self._values)
        except _TooLarge:
            self._too_large = True
            return None
        except Exception:
            return None
        return copy.getvalue()
