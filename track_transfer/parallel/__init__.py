"""The one parallel map: over this machine's cores or, within `connect_cluster`, over a Ray cluster.

A mapped function returns its results or writes them to the cache. It must not mutate its inputs, which may be copies.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import joblib
import torch

from track_transfer.parallel.cluster import get_current_cluster
from track_transfer.parallel.distributed import get_world_size
from track_transfer.utils.devices import is_device_thread_safe, limit_library_threads
from track_transfer.utils.progress import show_progress


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    """`function` on every item, one task a core, with results in order. Large results belong in the cache."""
    return list(parallel_stream(function, items, description))


def parallel_stream[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
    """Like `parallel_map`, but yields the results, for a streaming reduction."""
    return _iter_results(lambda batch: [function(item) for item in batch], items, 1, description)


def parallel_batches[T, R](
    function: Callable[[Sequence[T]], list[R]], items: Sequence[T], batch_size: int, description: str
) -> list[R]:
    """Like `parallel_map`, for a function that takes a batch of items and returns one result per item."""
    return list(_iter_results(function, items, batch_size, description))


def parallel_groups[T, R](
    function: Callable[[int, T], R], groups: Sequence[Sequence[T]], description: str
) -> list[list[R]]:
    """Like `parallel_map`, over the items of all groups at once. `function` also gets the group's index."""
    jobs = [(group_index, item) for group_index, group in enumerate(groups) for item in group]
    results = iter(parallel_map(lambda job: function(*job), jobs, description))
    return [list(islice(results, len(group))) for group in groups]


def split_batches[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _iter_results[T, R](
    function: Callable[[Sequence[T]], list[R]], items: Sequence[T], batch_size: int, description: str
) -> Iterator[R]:
    if not items:
        return
    # torchrun gives each process one thread, but here all except the first are waiting.
    threads = joblib.cpu_count() if get_world_size() > 1 else torch.get_num_threads()
    threads = threads if is_device_thread_safe() else 1
    with limit_library_threads():
        if cluster := get_current_cluster():
            results = cluster.map(function, split_batches(items, max(batch_size, cluster.get_batch_size(len(items)))))
        else:
            results = _map_on_threads(function, split_batches(items, batch_size), threads)
        yield from show_progress(chain.from_iterable(results), description, len(items))


def _map_on_threads[T, R](function: Callable[[T], list[R]], batches: Sequence[T], threads: int) -> Iterator[list[R]]:
    """Threads share one copy of a model, and decoders, OpenCV and torch all release the GIL."""
    # Exceptions are deferred until the running tasks finish. joblib would raise while they are still writing files.
    failures: list[Exception] = []

    def run_batch(batch: T) -> list[R]:
        try:
            return [] if failures else function(batch)
        except Exception as error:
            failures.append(error)
            return []

    pool = joblib.Parallel(n_jobs=min(len(batches), threads), prefer="threads", return_as="generator")
    yield from (results for results in pool(joblib.delayed(run_batch)(batch) for batch in batches) if not failures)
    if failures:
        raise failures[0]
