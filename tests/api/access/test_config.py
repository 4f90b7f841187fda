import codecs

import pytest

from bonsaiq.api.access.auth import anonymous, authenticate
from bonsaiq.api.access.config_file import ConfigError, ConfigFile, Limits, hash_key, load_config
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest

TEXT = f"""
[defaults]
max_queued = 50
weight = 2

[tenants.research]
weight = 3
max_slots = 1

[[keys]]
sha256 = "{hash_key("one")}"
tenant = "research"

[[keys]]
sha256 = "{hash_key("two").upper()}"
tenant = "webui"
front_end = true
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "bonsaiq.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_a_tenant_takes_from_the_defaults_what_it_does_not_set(load):
    assert load(TEXT).limits("research") == Limits(weight=3, max_queued=50, max_slots=1)
    assert load(TEXT).limits("other") == Limits(weight=2, max_queued=50)


@pytest.mark.parametrize("content", [codecs.BOM_UTF8 + TEXT.encode(), TEXT.replace("\n", "\r\n"), TEXT.strip()])
def test_files_as_editors_save_them(load, content):
    assert load(content) == load(TEXT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("weight = 3", "weight = "), r"not valid TOML.*line 7"),
        (TEXT.replace("weight = 3", "wieght = 3"), r"tenants\.research\.wieght: is not a known setting"),
        (TEXT.replace("weight = 3", "weight = 0"), r"tenants\.research\.weight: should be greater"),
        (TEXT.replace("weight = 3", "weight = nan"), r"tenants\.research\.weight: should be a finite number"),
        (TEXT.replace("max_slots = 1", 'max_slots = "1"'), r"tenants\.research\.max_slots: should be a valid integer"),
        (TEXT.replace("tenants.research", 'tenants."a b"'), r"tenants\.a b: a tenant's name"),
        (TEXT.replace('"webui"', '"research.0123456789abcdef0123"'), r"keys\[1\]\.tenant: .* a front end's user"),
        (TEXT.replace('"research"', '"Research"'), r"keys\[0\]\.tenant: .* differ only in case"),
        (TEXT.replace('tenant = "webui"', ""), r"keys\[1\]\.tenant: is required"),
        (TEXT.replace(hash_key("one"), hash_key("two")), r"keys\[1\]\.sha256: this key is listed twice"),
        (TEXT.replace("[[keys]]", "[[key]]"), r"key: is not a known setting"),
        (TEXT + "[presets.a]\ntemprature = 1", r"presets\.a\.temprature: is not a known setting"),
        (TEXT + "[presets.a]\nmirostat = 3", r"presets\.a: mirostat: should be 0, 1 or 2"),
        (TEXT + '[aliases]\ngpt-4.1 = "a"', r"aliases\.gpt-4: a name with a dot needs quotes"),
        (TEXT + 'expires = "soon"', r"keys\[1\]\.expires: should be a date"),
        (TEXT + 'label = "a\\u001b[2J"', r"keys\[1\]\.label: should be one line"),
        (TEXT + "a = " + "9" * 5000, "not valid TOML"),
        (TEXT + "a = " + "[" * 5000, "nested too deeply"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_an_error_names_the_place(load, content, message):
    with pytest.raises(ConfigError, match=r"bonsaiq\.toml: .*" + message):
        load(content)


def test_a_key_pasted_in_place_of_its_hash_is_not_repeated(load):
    with pytest.raises(ConfigError, match=r"keys\[0\]\.sha256: .* not the key") as error:
        load(TEXT.replace(hash_key("one"), "bq-secret"))
    assert "bq-secret" not in str(error.value)


def test_the_key_decides_the_tenant(load):
    config = load(TEXT)
    for headers in ({"authorization": "bearer  one"}, {"x-api-key": "one", "authorization": "Bearer unused"}):
        caller = authenticate(config, headers | {"x-tenant": "webui", "x-openwebui-user-id": "ann"})
        assert (caller.for_user("bob").tenant, caller.admin) == ("research", False)
    for headers in ({}, {"authorization": "Bearer three"}, {"x-api-key": hash_key("one")}, {"authorization": "one"}):
        with pytest.raises(ApiError) as refusal:
            authenticate(config, headers)
        assert refusal.value.status == 401


@pytest.mark.parametrize("moment", ["-01-31", "-01-31T12:00:00", "-01-31T12:00:00+09:00"])
def test_a_key_works_until_it_expires(load, moment):
    assert authenticate(load(f"{TEXT}expires = 2999{moment}"), {"x-api-key": "two"}).account == "webui"
    with pytest.raises(ApiError, match="has expired"):
        authenticate(load(f"{TEXT}expires = 2020{moment}"), {"x-api-key": "two"})


def test_users_of_a_front_end_are_tenants_beneath_it(load):
    shared = authenticate(load(TEXT), {"x-api-key": "two"})
    ann = authenticate(load(TEXT), {"x-api-key": "two", "x-openwebui-user-id": "ann@example.org"})
    assert shared.tenant == "webui"
    assert ann.tenant.startswith("webui.")
    assert ann.for_user("bob").tenant == shared.for_user("ann@example.org").tenant != shared.for_user("bob").tenant


def test_without_keys_a_header_names_the_tenant():
    assert anonymous(ConfigFile(), {"authorization": "Bearer anything"}).tenant == "default"
    assert anonymous(ConfigFile(), {"x-tenant": "team-1"}).tenant == "team-1"
    with pytest.raises(InvalidRequest, match="X-Tenant"):
        anonymous(ConfigFile(), {"x-tenant": "a:b"})
