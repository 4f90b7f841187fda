"""Routes that describe the models being served."""

import time
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import parameters
from bonsaiq.api.service import Service, admit
from bonsaiq.protocol.recommended import default_sampling
from bonsaiq.protocol.sampling import Sampling
from bonsaiq.queue.errors import Unavailable

STARTED = int(time.time())
# By OpenRouter's names.
_OUTPUTS = {"generate": "text", "embed": "embeddings", "rerank": "rerank"}

router = APIRouter()


@router.get("/v1/models")
@router.get("/models", include_in_schema=False)
async def list_models(request: Request) -> Response:
    service, caller = await admit(request)
    models = {model.name: model for model in await service.models(caller)}
    page = {"has_more": False, "first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
    return json_response({"object": "list", "data": [_describe(service, model) for model in models.values()], **page})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    service, caller = await admit(request)
    return json_response(_describe(service, await service.find_model(caller, name)))


def sampling_defaults(model: ServedModel, preset: Preset | None) -> Sampling:
    of_model = default_sampling(model.card.sampling_defaults, model.route.sampling_advice, thinks=True)
    return Sampling.model_validate(of_model | (preset.plain_settings() if preset else {}))


def _describe(service: Service, model: ServedModel) -> JsonObject:
    preset = service.config.presets.get(model.name)
    card, context_limit = model.card, model.route.context_limit
    inputs = ["text", "image"] if card.images else ["text"]
    meta = {"n_ctx": context_limit, "n_ctx_train": card.trained_context, "n_vocab": card.vocab_size}
    return {
        "id": model.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "bonsaiq",
        "state": model.route.state,
        "max_model_len": context_limit,
        "meta": meta | ({"n_embd": card.encoder.dimensions} if card.encoder and card.task == "embed" else {}),
        "architecture": {"input_modalities": inputs, "output_modalities": [_OUTPUTS[card.task]]},
        "constraint": next(iter(preset.given_constraints()), None) if preset else None,
        # Anthropic's names.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(STARTED, UTC),
        "lifecycle": "active",
        "max_input_tokens": context_limit,
        "max_tokens": context_limit,
    }


@router.get("/props", openapi_extra=parameters("query", model="string"))
async def props(request: Request) -> Response:
    service, caller = await admit(request)
    model = await service.find_model(caller, request.query_params.get("model"))
    card, preset = model.card, service.config.presets.get(model.name)
    params = sampling_defaults(model, preset).model_dump() | {
        "seed": -1,
        "n_predict": preset.max_tokens if preset else -1,
    }
    return json_response(
        {
            "default_generation_settings": {"n_ctx": model.route.context_limit, "params": params},
            "total_slots": model.route.slots,
            "model_alias": model.name,
            "model_path": card.name,
            "chat_template": card.chat_template or "",
            "chat_format": model.text.chat_format and model.text.chat_format.describe(),
            **model.text.marks,
            "modalities": {"vision": card.images is not None, "audio": False},
            "build_info": f"bonsaiq {version('bonsaiq')}",
        }
    )


@router.get("/slots", openapi_extra=parameters("query", model="string", fail_on_no_slot="integer"))
async def slots(request: Request) -> Response:
    """The slots of every worker that serves the model."""
    service, caller = await admit(request)
    model = await service.find_model(caller, request.query_params.get("model"))
    fleet = await service.queue.snapshot(backlog=False)
    workers = [w for w in fleet.workers if fleet.models.get(w.model) == model.card.name and not w.draining]
    states = [(worker.context_limit, slot < worker.running) for worker in workers for slot in range(worker.slots)]
    if request.query_params.get("fail_on_no_slot", "0") != "0" and all(is_busy for _, is_busy in states):
        raise Unavailable("No slot is free.")
    return json_response(
        [{"id": index, "n_ctx": limit, "is_processing": is_busy} for index, (limit, is_busy) in enumerate(states)]
    )
