"""Loading a model on first use, once, whichever thread of a parallel map asks first."""

from collections.abc import Callable
from threading import Lock


class Lazy[T]:
    """A value that `load` produces on the first `get`. Pickling loads it, so that workers need no download."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load, self._lock = load, Lock()
        self._value: T | None = None

    @property
    def is_loaded(self) -> bool:
        return self._value is not None

    def get(self) -> T:
        with self._lock:
            if self._value is None:
                self._value = self._load()
            return self._value

    def __getstate__(self) -> tuple[T]:
        return (self.get(),)

    def __setstate__(self, state: tuple[T]) -> None:
        self._value, self._lock = state[0], Lock()
