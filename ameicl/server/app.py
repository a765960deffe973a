"""The application, and the process that serves it."""

import atexit
import gc
import logging
import socket
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ameicl.engine.backends.connection import KEY_VARIABLES, api_key, is_loopback
from ameicl.engine.factory import EngineSpec
from ameicl.engine.tokens import TokenEngine, with_tokenizer
from ameicl.errors import InputError
from ameicl.run.predict import predict
from ameicl.run.result import Run
from ameicl.server import classify, compatible, completions, native
from ameicl.server.limits import Limits
from ameicl.server.middleware import Admission, refusal
from ameicl.server.service import Served, Service
from ameicl.version import __version__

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


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = refusal(error.status_code, f"{error.detail}; /openapi.json lists the endpoints")
    response.headers.update(error.headers or {})
    return response


def create_app(
    engine: TokenEngine, limits: Limits, key: str | None = None, run: Run | None = None
) -> FastAPI:
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="ameicl", version=__version__, docs_url=None, redoc_url=None)
    app.state.service = service = Service(engine, limits)
    for each in (native.router, compatible.router, completions.router, router):
        app.include_router(each)
    if run is not None:
        # This loads the run's files and its embedder, and refuses a model that is not the run's.
        predict(run, [classify.sample_row(run)], engine, progress=False)
        app.state.run = run
        app.include_router(classify.router)
    app.add_exception_handler(HTTPException, _unrouted)
    app.add_middleware(Admission, service=service, key=key, paths=set(app.openapi()["paths"]))
    return app


def serve(spec: EngineSpec, host: str, port: int, limits: Limits, run: Run | None = None) -> None:
    """Serve until a signal arrives; requests that were accepted by then are answered."""
    key = api_key(KEY_VARIABLES[0])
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
            app = create_app(with_tokenizer(engine, "serving"), limits, key, run)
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
