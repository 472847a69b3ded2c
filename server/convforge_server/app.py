"""Builds the FastAPI application."""

from typing import Any

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from convforge_server import VERSION
from convforge_server.guard import MAX_BODY_BYTES, Guard
from convforge_server.problems import Problem, documented, handle_problems
from convforge_server.routes import catalogue, jobs, system
from convforge_server.services import Services
from convforge_server.streams import Streams


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the problem schema, which FastAPI could list only as plain `application/json`."""
        document = super().openapi()
        problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= problem.pop("$defs") | {"Problem": problem}
        return document


def create_app(services: Services, streams: Streams) -> FastAPI:
    app = _App(
        title="convforge",
        summary="Trains image classifiers on a GPU or a CPU, and streams each epoch back.",
        version=VERSION,
        lifespan=lambda _: streams.running(),
        responses=documented("4XX"),
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
    )
    app.state.services = services
    app.state.streams = streams
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(Guard)  # added last, so it runs first
    handle_problems(app)
    for routes in (jobs, catalogue, system):
        app.include_router(routes.router)
    return app
