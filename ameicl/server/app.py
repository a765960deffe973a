"""The application, and the process that serves it."""

import atexit
import gc
import logging
import os
import socket
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ameicl import __version__
from ameicl.engine.backends.connection import KEY_VARIABLES
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import AmeiclError, InputError
from ameicl.server import compatible, completions, native
from ameicl.server.limits import Limits, Refused
from ameicl.server.middleware import Admission, is_loopback, refusal
from ameicl.server.service import Served, Service

router = APIRouter(tags=["status"])


@router.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/v1/models")
async def models(service: Served) -> dict[str, Any]:
    info = service.engine.info
    card = {
        "id": info.model,
        "object": "model",
        "created": 0,
        "owned_by": "ameicl",
        "max_model_len": info.context,
    }
    return {"object": "list", "data": [card]}


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (
            f"{'.'.join(map(str, each['loc']))[:80]}: {each['msg']}" for each in error.errors()[:4]
        )
        return refusal(422, "; ".join(problems))
    status = (
        error.status
        if isinstance(error, Refused)
        else 400
        if isinstance(error, InputError)
        else 500
    )
    return refusal(status, str(error))


def create_app(engine: Engine, limits: Limits, key: str | None = None) -> FastAPI:
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="ameicl", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service = Service(engine, limits)
    for each in (native.router, compatible.router, completions.router, router):
        app.include_router(each)
    for kind in (AmeiclError, RequestValidationError):
        app.add_exception_handler(kind, _failed)
    app.add_middleware(Admission, service=service, key=key, paths=set(app.openapi()["paths"]))
    return app


def serve(spec: EngineSpec, host: str, port: int, limits: Limits) -> None:
    """Serve until a signal arrives; requests that were accepted by then are answered."""
    key = os.environ.get(KEY_VARIABLES[0]) or None
    if key is None and not is_loopback(host):
        raise InputError(f"set {KEY_VARIABLES[0]} to serve on {host}, which others can reach")
    # Take the port before the model loads, but accept nothing until it has.
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    ) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {host} port {port}: {error}") from error
        with spec.opened() as engine:
            app = create_app(engine, limits, key)
            gc.freeze()  # a full collection over the libraries would stall every request
            atexit.register(gc.unfreeze)
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            logging.getLogger("ameicl").info(
                "Serving on http://%s:%d", address, listener.getsockname()[1]
            )
            config = uvicorn.Config(
                app, log_level="warning", access_log=False, timeout_keep_alive=75
            )
            uvicorn.Server(config).run([listener])
