"""The command that looks after the feature cache."""

from os import PathLike
from pathlib import Path

from track_transfer.errors import TrackTransferError
from track_transfer.utils.cache import Cache, CacheUsage, get_default_cache_directory


def cache(folder: str | PathLike[str] | None = None, *, max_gb: float | None = None) -> dict[str, CacheUsage]:
    """What a cache holds, by kind. With `max_gb` it is first pruned to that size, the longest unused entries first."""
    if folder is not None and not Path(folder).is_dir():
        raise TrackTransferError(f"{folder} is not a directory.")
    feature_cache = Cache(get_default_cache_directory() if folder is None else Path(folder))
    feature_cache.restrict_permissions()
    if max_gb is not None:
        feature_cache.prune(max_gb * 1e9)
    return feature_cache.get_usage()
