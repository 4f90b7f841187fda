"""The OpenAPI description. Routes parse their bodies off the event loop, so FastAPI has to be told of them."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from bonsaiq.api.http.body import Fields, JsonObject

_REFERENCE = "#/components/schemas/{model}"
_PROBES = ("/health", "/readyz", "/livez")
_body_types: dict[str, type[Fields]] = {}


def request_body(*types: type[Fields]) -> JsonObject:
    _body_types.update({body_type.__name__: body_type for body_type in types})
    references = [{"$ref": _REFERENCE.format(model=body_type.__name__)} for body_type in types]
    schema = references[0] if len(references) == 1 else {"anyOf": references}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def parameters(place: str, **types: str) -> JsonObject:
    return {"parameters": [{"name": name, "in": place, "schema": {"type": kind}} for name, kind in types.items()]}


def describe_api(app: FastAPI) -> JsonObject:
    if app.openapi_schema is None:
        description = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        _, bodies = models_json_schema([(kind, "validation") for kind in _body_types.values()], ref_template=_REFERENCE)
        description["components"] = {
            "schemas": bodies["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        for path, operations in description["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in _PROBES else [{"key": []}, {}]
                operation["responses"].pop("422", None)
                operation["responses"]["default"] = {"description": "An object whose `error.message` names the cause."}
        app.openapi_schema = description
    return app.openapi_schema
