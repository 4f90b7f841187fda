"""Ollama's routes that describe models, and those that would change them."""

import hashlib
import json
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import Fields, JsonObject, parse_json
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import request_body
from bonsaiq.api.routes.models import STARTED, sampling_defaults
from bonsaiq.api.service import admit

# The release of Ollama whose API this follows. Clients turn features on by it.
API_VERSION = "0.32.0"
_MODIFIED_AT = datetime.fromtimestamp(STARTED, UTC)
# Only `serve` knows when it will unload a model. Clients show a date so far ahead as "forever".
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)
# Continue offers code completion only if a model's template holds the word `.Suffix`.
_SUFFIX_NOTE = "{#- A request's .Suffix goes between the model's fill-in-the-middle tokens. -#}"
_CAPABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}
_SHOWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty")

router = APIRouter(prefix="/api")


class ShowRequest(Fields):
    model: str = ""
    # Its older name.
    name: str = ""


@router.get("/version")
@router.head("/version", include_in_schema=False)
async def ollama_version(request: Request) -> Response:
    await admit(request)
    return json_response({"version": API_VERSION, "bonsaiq": version("bonsaiq")})


@router.get("/tags")
@router.head("/tags", include_in_schema=False)
async def ollama_tags(request: Request) -> Response:
    service, caller = await admit(request)
    models = await service.models(caller)
    return json_response({"models": [_listed(model) | {"modified_at": _MODIFIED_AT} for model in models]})


@router.get("/ps")
async def ollama_ps(request: Request) -> Response:
    """The models that have a worker, each under the first name by which the caller may use it."""
    service, caller = await admit(request)
    running: dict[str, JsonObject] = {}
    for model in await service.models(caller):
        if model.route.ready:
            state = {"expires_at": _NEVER, "context_length": model.route.context_limit}
            running.setdefault(model.route.name, _listed(model) | state | {"size_vram": model.route.summary.gpu_bytes})
    return json_response({"models": list(running.values())})


@router.post("/show", openapi_extra=request_body(ShowRequest))
async def ollama_show(request: Request) -> Response:
    service, caller = await admit(request)
    async with service.uploads.read(request, caller.account) as body:
        fields = await service.compute(caller, lambda: ShowRequest.parse(parse_json(body)))
    model = await service.find_model(caller, fields.model or fields.name)
    summary, card, preset = model.route.summary, model.card, service.config.presets.get(model.name)
    return json_response(
        {
            "modified_at": _MODIFIED_AT,
            "template": template_of(model),
            "parameters": _parameters(model, preset),
            "details": _details(model),
            "capabilities": _capabilities(model),
            "model_info": {
                "general.architecture": summary.family,
                "general.basename": card.name,
                "general.parameter_count": summary.parameters,
                # Clients size their prompts by it, so it is the limit that holds and not the trained one.
                f"{summary.family}.context_length": model.route.context_limit,
                f"{summary.family}.embedding_length": card.encoder.dimensions if card.encoder else summary.width,
            },
        }
    )


@router.api_route("/blobs/{digest}", methods=["HEAD", "POST"], include_in_schema=False)
@router.delete("/delete", include_in_schema=False)
@router.post("/copy", include_in_schema=False)
@router.post("/create", include_in_schema=False)
@router.post("/push", include_in_schema=False)
@router.post("/pull", include_in_schema=False)
async def refuse_change(request: Request) -> Response:
    await admit(request)
    raise ApiError(
        403,
        "Models cannot be pulled, created, copied, pushed or deleted over HTTP. The operator chooses them with "
        "`bonsaiq serve --model`, and /api/tags lists them.",
    )


def template_of(model: ServedModel) -> str:
    return (_SUFFIX_NOTE if "insert" in _capabilities(model) else "") + (model.card.chat_template or "")


def _listed(model: ServedModel) -> JsonObject:
    return {
        "name": model.name,
        "model": model.name,
        "size": model.route.summary.size_bytes,
        "digest": hashlib.sha256(f"{model.route.fingerprint} {model.name}".encode()).hexdigest(),
        "details": _details(model),
        "capabilities": _capabilities(model),
    }


def _details(model: ServedModel) -> JsonObject:
    summary = model.route.summary
    unit, letter = (1e9, "B") if summary.parameters >= 1e9 else (1e6, "M")
    return {
        "parent_model": "" if model.name == model.route.name else model.route.name,
        "format": summary.format,
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": f"{summary.parameters / unit:.1f}{letter}",
        "quantization_level": summary.weight_type,
    }


def _capabilities(model: ServedModel) -> list[str]:
    chat_format = model.text.chat_format
    thoughts, task = chat_format and chat_format.thoughts, model.card.task
    more = {"vision": model.card.images, "tools": chat_format, "thinking": thoughts, "insert": model.text.infill}
    return [_CAPABILITIES[task], *(name for name, has in more.items() if has and task == "generate")]


def _parameters(model: ServedModel, preset: Preset | None) -> str:
    """As a Modelfile writes them."""
    settings: list[tuple[str, object]] = [("num_ctx", model.route.context_limit)]
    if model.card.task == "generate":
        defaults = sampling_defaults(model, preset)
        settings += [(name, getattr(defaults, name)) for name in _SHOWN_SETTINGS]
        settings += [("stop", stop) for stop in (preset.stop if preset else ())]
    return "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in settings)
