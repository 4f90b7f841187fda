import pytest

from bonsaiq.api.catalog.names import Names
from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.routing import Route


def routes(**slots):
    return {name: Route(name, f"{name}@1", count, 0, (1024,)) for name, count in slots.items()}


ONE, TWO, ONE_AWAKE = routes(oak=2), routes(elm=2, oak=2), routes(elm=0, oak=2)
QUICK = {"quick": Preset(max_tokens=3)}


def resolve(name, served, presets=(), **aliases):
    route, preset = Names(dict(presets), aliases).resolve(name, served)
    return route.name, preset


def refusal(*arguments, **aliases):
    with pytest.raises(ApiError) as caught:
        resolve(*arguments, **aliases)
    assert caught.value.status == 404
    return str(caught.value)


def test_any_name_means_the_model_only_where_there_is_nothing_else():
    assert resolve("gpt-4o", ONE) == ("oak", None)
    assert refusal("quik", ONE, QUICK).endswith("the names are oak, quick")
    assert refusal("Oak", TWO).endswith("the names are elm, oak")
    assert refusal("elmm", ONE_AWAKE).endswith("the names are elm, oak")


@pytest.mark.parametrize("name", [None, ""])
def test_no_name_means_the_only_model_that_has_workers(name):
    assert resolve(name, ONE, QUICK) == resolve(name, ONE_AWAKE) == ("oak", None)
    with pytest.raises(InvalidRequest, match="model: is required"):
        resolve(name, TWO)


def test_a_preset_never_gets_another_model_than_it_means():
    assert resolve("quick", ONE, QUICK) == ("oak", "quick")
    assert resolve("quick", ONE_AWAKE, {"quick": Preset(model="elm")}) == ("elm", "quick")
    assert resolve("elm", TWO, {"elm": Preset(max_tokens=3)}) == ("elm", "elm")
    assert "the preset 'quick' is for 'oka'" in refusal("quick", ONE, {"quick": Preset(model="oka")})
    for served in (TWO, ONE_AWAKE):
        assert "the preset 'quick' needs a `model`" in refusal("quick", served, QUICK)


def test_aliases():
    aliases = {"claude-*": "oak", "claude-haiku*": "elm", "claude-3[1m]": "elm", "gpt-?o": "quick", "*": "oak"}
    presets = {"quick": Preset(model="elm")}
    names = ["claude-haiku-4", "claude-3[1m]", "gpt-4o", "elm", "quick", "org/other"]
    assert [resolve(name, TWO, presets, **aliases) for name in names] == [
        ("oak", None),
        ("elm", None),
        ("elm", "quick"),
        ("elm", None),
        ("elm", "quick"),
        ("oak", None),
    ]
    assert "the alias 'gpt' leads to 'oka'" in refusal("gpt", ONE, gpt="oka")


def test_a_second_model_shows_the_presets_that_it_breaks():
    names = Names(QUICK | {"named": Preset(model="oak")}, {"gpt-*": "named"})
    assert list(names.faults(ONE)) == []
    [fault] = names.faults(TWO)
    assert fault.startswith("the preset 'quick' needs a `model`")


def test_a_tenant_gets_only_the_models_and_presets_that_it_is_allowed():
    presets = {"terse": Preset(model="oak"), "wordy": Preset(model="elm")}

    def found(name, *allowed):
        try:
            route, preset = Names(presets, {"gpt-*": "elm"}, allowed).resolve(name, TWO)
        except (ApiError, InvalidRequest) as error:
            return str(error)
        return route.name, preset

    assert [found(name, "o*") for name in (None, "oak", "terse")] == [("oak", None), ("oak", None), ("oak", "terse")]
    for name in ("elm", "wordy", "gpt-4"):
        assert found(name, "oak") == f"model: this tenant may not use {name!r}; its names are oak, terse"
    assert found("ash", "oak") == "model: there is no 'ash'; the names are oak, terse"
    assert found(None, "wordy") == found("wordy", "wordy") == ("elm", "wordy")
    assert found("elm", "wordy") == "model: this tenant may not use 'elm'; its names are wordy"
    assert found(None) == "model: is required; this tenant's names are none"


def with_encoders(served, **tasks):
    return served | {name: Route(name, f"{name}@1", 0, 0, (512,), task=task) for name, task in tasks.items()}


MIXED = with_encoders(ONE, mini="embed", marco="rerank")


@pytest.mark.parametrize("name", [None, "some-clients-default"])
@pytest.mark.parametrize(
    ("task", "meant"), [(None, "oak"), ("generate", "oak"), ("embed", "mini"), ("rerank", "marco")]
)
def test_a_request_goes_to_the_only_model_that_can_do_it(name, task, meant):
    assert Names({}, {}).resolve(name, MIXED, task)[0].name == meant


def test_a_model_of_another_kind_names_one_that_can():
    names = Names(QUICK, {})
    for name, served, task, message in [
        ("oak", MIXED, "embed", "oak is a chat model, and cannot embed; use mini"),
        ("quick", MIXED, "rerank", "oak is a chat model, and cannot rerank; use marco"),
        ("mini", MIXED | TWO, "generate", "mini is an embedding model, and cannot write text; use oak or elm"),
        (None, TWO, "rerank", "a reranker can, but none is served"),
        ("text-embedding-3-small", with_encoders(ONE, e5="embed", mini="embed"), "embed", "the names are"),
    ]:
        with pytest.raises((InvalidRequest, ApiError), match=message):
            names.resolve(name, served, task)


def test_a_pattern_catches_only_requests_that_its_model_can_do():
    names = Names({}, {"*": "elm", "text-*": "e5"})
    served = with_encoders(TWO, e5="embed", mini="embed")
    assert [names.resolve("text-3", served, task)[0].name for task in ("generate", "embed")] == ["elm", "e5"]


def test_a_model_that_is_not_loaded_still_makes_no_name_ambiguous():
    with pytest.raises(InvalidRequest, match="model: is required"):
        resolve(None, ONE | {"elm": Route("elm", "elm@1", 0, 0, (1024,), offer="idle")})
