"""Builds the FastAPI application."""

from typing import Any

from fastapi import FastAPI

from convforge_server import VERSION
from convforge_server.access import PUBLIC_PATHS, Access
from convforge_server.guard import Guard
from convforge_server.metrics import Metrics
from convforge_server.predictions import Predictors
from convforge_server.problems import Problem, documented, handle_problems
from convforge_server.routes import (
    dashboard,
    datasets,
    jobs,
    pictures,
    presets,
    sweeps,
    system,
    trained,
)
from convforge_server.services import Services
from convforge_server.streams import Streams


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds tokens, and the problem schema, which FastAPI could list only as plain JSON."""
        document = super().openapi()
        problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= problem.pop("$defs") | {"Problem": problem}
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        for path in PUBLIC_PATHS & document["paths"].keys():
            document["paths"][path]["get"]["security"] = []
        return document


def create_app(services: Services, streams: Streams, access: Access) -> FastAPI:
    app = _App(
        title="convforge",
        summary="Trains image classifiers on a GPU or a CPU, and streams each epoch back.",
        version=VERSION,
        lifespan=lambda _: streams.running(),
        responses=documented("4XX", "5XX"),
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
    )
    app.state.services = services
    app.state.streams = streams
    app.state.predictors = Predictors(services)
    app.state.access = access
    app.state.metrics = Metrics(services)
    app.add_middleware(Guard, access=access, upload_bytes=services.settings.limits.upload_bytes)
    app.add_middleware(app.state.metrics.timed)
    handle_problems(app)
    for routes in (jobs, sweeps, trained, datasets, pictures, presets, system, dashboard):
        app.include_router(routes.router)
    return app
