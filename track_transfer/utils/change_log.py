"""The latest value of each key, with sequence numbers, so that a client can fetch only what it has not seen."""

from collections.abc import Hashable, Mapping
from itertools import takewhile
from threading import Lock


class ChangeLog:
    """Thread-safe. Its size is bounded by the number of keys."""

    def __init__(self) -> None:
        self._lock, self._sequence = Lock(), 0
        self._entries: dict[Hashable, tuple[int, object]] = {}  # In ascending order of sequence number.

    def publish[Key: Hashable](self, values: Mapping[Key, object]) -> None:
        """Clients see all of `values` or none."""
        with self._lock:
            self._sequence += bool(values)
            for key, value in values.items():
                self._entries.pop(key, None)
                self._entries[key] = self._sequence, value

    def read_since(self, sequence: int) -> tuple[int, list[object]]:
        """The current sequence number, and the values that were published after `sequence`."""
        with self._lock:
            newer = takewhile(lambda entry: entry[0] > sequence, reversed(self._entries.values()))
            return self._sequence, [value for _, value in newer]
