"""Which model, and which preset, a request's `model` means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.encoder import Task
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.routing import Route

NO_WORKER = "No worker is ready to serve a model yet."
# Matching takes longer with a longer name, and no client's name comes near this.
_MAX_ALIASED_CHARS = 1000
_VERBS = {"generate": "write text", "embed": "embed", "rerank": "rerank"}
_KINDS = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a reranker"}

Routes = Mapping[str, Route]


@dataclass(frozen=True)
class Names:
    presets: Mapping[str, Preset]
    aliases: Mapping[str, str]
    # Patterns of the models and presets that the tenant may use. A model brings its presets with it.
    allowed: Sequence[str] = ("*",)

    def resolve(self, name: str | None, routes: Routes, task: Task | None = None) -> tuple[Route, str | None]:
        """The route of a model that can do `task`, and the preset's name."""
        if not routes:
            raise Unavailable(NO_WORKER)
        route, preset = self._named(name, routes, task) if name else self._default(routes, task)
        if not (self.allows(route.name) or (preset and self.allows(preset))):
            raise _not_found(f"this tenant may not use {name!r:.100}; its names are {self._listing(routes)}")
        if task and route.task != task:
            able = list(filter(self.allows, _able(routes, task)))
            advice = f"use {' or '.join(able)}" if able else f"{_KINDS[task]} can, but none is served"
            raise InvalidRequest(f"model: {route.name} is {_KINDS[route.task]}, and cannot {_VERBS[task]}; {advice}")
        return route, preset

    def allows(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self.allowed)

    def _default(self, routes: Routes, task: Task | None) -> tuple[Route, str | None]:
        """The tenant's only model for the task, or else the only preset that it is allowed."""
        own = {name: route for name, route in routes.items() if self.allows(name)}
        if able := _able(own, task or "generate"):
            return _default_route(able), None
        presets = list(filter(self.allows, self.presets))
        if len(presets) == 1 and len(own) < len(routes) and task in (None, "generate"):
            return self._preset_route(presets[0], routes), presets[0]
        if not own:
            raise InvalidRequest(f"model: is required; this tenant's names are {self._listing(routes)}")
        return next(iter(own.values())) if task else _default_route(own), None

    def _named(self, name: str, routes: Routes, task: Task | None) -> tuple[Route, str | None]:
        """A preset comes before a model, and both before an alias."""
        able = _able(routes, task or "generate")
        # Ollama's clients add this tag to a name that has none.
        if name not in (known := {*self.presets, *routes, *self.aliases}) and name.removesuffix(":latest") in known:
            name = name.removesuffix(":latest")
        if name not in self.presets and name not in routes:
            name = self._alias_target(name, routes, task) or name
        if name in self.presets:
            return self._preset_route(name, routes), name
        if name in routes:
            return routes[name], None
        # Only here can a mistyped name not be taken for something else that the client might have meant.
        if len(able or routes) == 1 and not (self.presets and task in (None, "generate")):
            return _default_route(able or routes), None
        raise _not_found(f"there is no {name!r:.100}; the names are {self._listing(routes)}")

    def faults(self, routes: Routes) -> Iterator[str]:
        """Why presets and aliases of the file cannot be served with these models."""
        for check, names in ((self._preset_route, self.presets), (self._checked_target, self.aliases)):
            for name in names:
                try:
                    check(name, routes)
                except ApiError as error:
                    yield str(error).removeprefix("model: ")

    def _alias_target(self, name: str, routes: Routes, task: Task | None) -> str | None:
        """An exact name wins, and then the first pattern in the file that does not lead to another kind of model."""
        patterns = (
            pattern
            for pattern, target in self.aliases.items()
            if fnmatchcase(name[:_MAX_ALIASED_CHARS], pattern)
            and task in (None, routes[target].task if target in routes else "generate")
        )
        pattern = name if name in self.aliases else next(patterns, None)
        return pattern and self._checked_target(pattern, routes)

    def _checked_target(self, pattern: str, routes: Routes) -> str:
        target = self.aliases[pattern]
        if target not in self.presets and target not in routes:
            raise _not_found(f"the alias {pattern!r} leads to {target!r}, but the names are {self._listing(routes)}")
        return target

    def _preset_route(self, name: str, routes: Routes) -> Route:
        model, models = self.presets[name].model, ", ".join(filter(self.allows, routes))
        if route := routes.get(model or name):
            return route
        if model:
            raise _not_found(f"the preset {name!r} is for {model!r}, but the models are {models}")
        if len(able := _able(routes, "generate") or routes) > 1:
            raise _not_found(f"the preset {name!r} needs a `model` in --config, as there are several: {models}")
        return _default_route(able)

    def _listing(self, routes: Routes) -> str:
        writers = list(_able(routes, "generate"))
        implied = writers[0] if len(writers) == 1 else ""
        models = {name: name for name in routes} | {name: p.model or implied for name, p in self.presets.items()}
        return ", ".join(name for name, model in models.items() if self.allows(name) or self.allows(model)) or "none"


def _able(routes: Routes, task: Task) -> Routes:
    return {name: route for name, route in routes.items() if route.task == task}


def _default_route(routes: Routes) -> Route:
    """A model that was retired keeps its name in Redis, and must not make the choice ambiguous."""
    candidates = [route for route in routes.values() if route.state != "unavailable"] or list(routes.values())
    if len(candidates) > 1:
        raise InvalidRequest(f"model: is required, since there are several: {', '.join(routes)}")
    return candidates[0]


def _not_found(cause: str) -> ApiError:
    return ApiError(404, f"model: {cause}")
