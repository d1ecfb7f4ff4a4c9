"""The HTTP interface of the live review page. Every path starts with the server's token."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from track_transfer.errors import TrackTransferError
from track_transfer.labeling.decisions import ImageDecision, VideoDecision
from track_transfer.pipeline.decision_store import DecisionEntry
from track_transfer.pipeline.live_learner import LearnerStatus, Prediction
from track_transfer.pipeline.live_session import Box, LiveSession
from track_transfer.webapp.review_data import Json, round_values, serialize_classes, serialize_detections
from track_transfer.webapp.review_images import ReviewImageStore

# Any port is allowed, so that the page works through an SSH tunnel.
ALLOWED_HOSTS = ("127.0.0.1", "localhost")
MAX_CLASS_NAME_LENGTH = 100
RESPONSE_HEADERS = {"Referrer-Policy": "same-origin", "X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff"}
IMMUTABLE_HEADERS = {"Cache-Control": "private, max-age=86400, immutable"}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Change(_Body):
    """`base_time` is the time of the decision that this one was derived from, if there was one."""

    name: str
    base_time: int | None


class _ImageChange(_Change):
    kind: Literal["photos"]
    decision: ImageDecision


class _VideoChange(_Change):
    kind: Literal["clips"]
    decision: VideoDecision


class _DecisionsBody(_Body):
    changes: list[Annotated[_ImageChange | _VideoChange, Field(discriminator="kind")]]


class _UpdatesBody(_Body):
    since: NonNegativeInt
    upcoming: list[str] = []


class _ClassBody(_Body):
    name: str = Field(max_length=MAX_CLASS_NAME_LENGTH)


class _SuggestionBody(_Body):
    image: str
    label: str
    existing: list[Box] = []


class _ExtentsBody(_SuggestionBody):
    point: tuple[float, float]


class _SimilarBody(_SuggestionBody):
    box: Box


def create_app(session: LiveSession, page: str, image_store: ReviewImageStore, token: str) -> FastAPI:
    # Telemetry would export the token, as part of each path.
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry={"exclude": lambda scope: True})
    prefix = f"/{token}"

    @app.middleware("http")
    async def guard_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        if problem := _find_access_problem(request, token):
            return JSONResponse({"detail": problem}, 403)
        response = await call_next(request)
        response.headers.update(RESPONSE_HEADERS)
        return response

    @app.exception_handler(TrackTransferError)
    @app.exception_handler(OSError)
    def report_error(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, TrackTransferError) else 500)

    @app.get(f"{prefix}/")
    def get_page() -> Response:
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})

    @app.get(f"{prefix}/{{kind}}/{{file_name}}")
    def get_image(kind: str, file_name: str) -> Response:
        if (path := image_store.get_file(f"{kind}/{file_name}")) is None:
            raise HTTPException(404, "The run has no such image.")
        return FileResponse(path, headers=IMMUTABLE_HEADERS)

    @app.post(f"{prefix}/api/decisions")
    def save_decisions(body: _DecisionsBody) -> Json:
        changes = [
            (DecisionEntry(change.kind, change.name, change.decision), change.base_time) for change in body.changes
        ]
        return {"conflicts": session.save_decisions(changes)}

    @app.post(f"{prefix}/api/updates")
    def get_updates(body: _UpdatesBody) -> Json:
        return _serialize_changes(session, *session.read_changes(body.since, body.upcoming))

    @app.post(f"{prefix}/api/classes")
    def add_class(body: _ClassBody) -> Json:
        return {"name": session.add_class(body.name), "classes": serialize_classes(session.dataset.classes)}

    @app.post(f"{prefix}/api/extents")
    def suggest_extents(body: _ExtentsBody) -> Json:
        return {"boxes": round_values(session.suggest_extents(body.image, body.label, body.point, body.existing), 2)}

    @app.post(f"{prefix}/api/similar")
    def find_similar(body: _SimilarBody) -> Json:
        detections = session.find_similar(body.image, body.label, body.box, body.existing)
        return {"boxes": serialize_detections(detections, session.dataset.classes)}

    return app


def _find_access_problem(request: Request, token: str) -> str | None:
    """The Host check stops DNS rebinding, the Origin check other sites, and the token the machine's other users."""
    host = request.headers.get("host", "")
    if host.partition(":")[0] not in ALLOWED_HOSTS:
        return f"The Host header must name {' or '.join(ALLOWED_HOSTS)}."
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "Requests from another origin are refused."
    if not secrets.compare_digest(request.scope["path"].removeprefix("/").partition("/")[0].encode(), token.encode()):
        return "Open the address that `tt review --serve` printed last."
    return None


def _serialize_changes(session: LiveSession, sequence: int, changes: list[object]) -> Json:
    """`status` and `classes` are absent if they have not changed."""
    dataset = session.dataset
    update: Json = {"sequence": sequence, "decisions": [], "predictions": []}
    for change in changes:
        match change:
            case DecisionEntry():
                update["decisions"].append(list(change))
            case Prediction(row, detections, priority, fit_count):
                boxes = serialize_detections(detections, dataset.classes)
                update["predictions"].append(
                    {"name": dataset.images[row].name, "boxes": boxes, "priority": priority, "fit_count": fit_count}
                )
            case LearnerStatus():
                update["status"] = change
            case tuple(classes):
                update["classes"] = serialize_classes(classes)
    return update
