"""Serving the live review page on the loopback interface."""

import logging
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import uvicorn

from track_transfer.config import Overrides
from track_transfer.errors import TrackTransferError
from track_transfer.labeling.decisions import Corrections
from track_transfer.pipeline.live_run import open_live_run, read_live_results
from track_transfer.pipeline.live_session import LiveSession
from track_transfer.pipeline.run_directory import REVIEW_DIRECTORY
from track_transfer.pipeline.workspace import AnyPath, Recipe
from track_transfer.utils import progress
from track_transfer.webapp.review_data import build_page_data, get_run_id
from track_transfer.webapp.review_images import ReviewImageStore
from track_transfer.webapp.review_page import merge_correction_files, render_page
from track_transfer.webapp.server_app import create_app

logger = logging.getLogger(__name__)

LOOPBACK_ADDRESS = "127.0.0.1"
# Below the range of ephemeral ports.
DEFAULT_PORTS = range(20_000, 30_000)


def serve_review(
    run: AnyPath,
    *,
    out: AnyPath | None = None,
    corrections: Sequence[AnyPath] = (),
    partial_boxes: bool = False,
    port: int | None = None,
    config: Recipe | None = None,
    settings: Overrides = (),
    device: str | None = None,
    cache: AnyPath | None = None,
    on_ready: Callable[[str], object] = print,
    stop: Event | None = None,
) -> None:
    """Serve the live review page until Ctrl+C, or until `stop` is set. `on_ready` gets the page's address.

    With `out`, `run` is a directory of images, and a new run is started in `out`. `corrections` and `partial_boxes`
    are those of `review`.
    """
    directory = Path(out or run)
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listener(port, directory))
        with open_live_run(Path(run), directory if out else None, config, settings, device, cache) as workspace:
            merge_correction_files(workspace.run, corrections, partial_boxes)
            results = read_live_results(workspace)
            image_store = ReviewImageStore(workspace.run / REVIEW_DIRECTORY, is_lazy=True)
            data, session = build_page_data(workspace.run, results, image_store), LiveSession(workspace, results)
        # The page fetches the decisions with its first update.
        data |= {"live": True, "canAddClasses": session.can_add_classes, "corrections": Corrections().model_dump()}
        token = secrets.token_urlsafe()
        app = create_app(session, render_page(data), image_store, token)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False))
        thread = Thread(target=server.run, args=[[listener]], daemon=True)

        stack.enter_context(_hide_progress_bars())
        session.learner.start()
        stack.callback(session.learner.stop)
        thread.start()
        try:
            with suppress(KeyboardInterrupt):
                on_ready(f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/")
                while thread.is_alive() and not (stop or Event()).wait(0.5):
                    pass  # On Windows, Ctrl+C does not interrupt a wait without a timeout.
        finally:
            server.should_exit = True
            thread.join()
    logger.info("The decisions are saved. `tt train %s` labels the other images with them, and trains.", directory)


def _open_listener(port: int | None, directory: Path) -> socket.socket:
    """By default a run keeps its port, so that the browser still holds what a killed server did not receive."""
    preferred = DEFAULT_PORTS[int(get_run_id(directory), 16) % len(DEFAULT_PORTS)] if port is None else port
    try:
        return socket.create_server((LOOPBACK_ADDRESS, preferred))
    except OSError as error:
        if port is not None:
            raise TrackTransferError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
            ) from None
        return socket.create_server((LOOPBACK_ADDRESS, 0))


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """The learner would print several for each finished image."""
    progress_logger = logging.getLogger(progress.__package__)
    level = progress_logger.level
    progress_logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        if level < logging.WARNING:  # Otherwise another server may have raised it, and will restore it.
            progress_logger.setLevel(level)
