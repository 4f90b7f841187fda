"""The string formats of JSON Schema, as patterns. A format that is not here is an annotation."""

from typing import NamedTuple


class Format(NamedTuple):
    """Validators differ at the edges of a format, so it is held between two patterns."""

    certain: str  # valid for all of them: what a model may write
    possible: str  # everything else is invalid for all of them: what `not` and `oneOf` may rely on


_HEX = "[0-9a-fA-F]"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"

_N = r"\d{1,9}"
_CLOCK_SPAN = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DURATION = f"P(?:(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|{_N}W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    options = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        after = [f"(?:{group}:){{0,{6 - before}}}{group}"] * (before < 7)
        after += [f"(?:{group}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        options.append(":".join([group] * before) + f"::(?:{'|'.join(after)})?")
    return f"(?:{'|'.join(options)})"


def _label(longest: int) -> str:
    """Two hyphens in third and fourth place announce Punycode, which no pattern can check."""
    edge, inner = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
    return f"{edge}(?:{inner}{{0,2}}{edge}|{inner}(?:{edge}{inner}|-{edge}){inner}{{0,{longest - 5}}}{edge})?"


# Both forms stay within 253 characters.
_HOSTNAME = rf"(?:{_label(63)}(?:\.{_label(62)}){{0,3}}|{_label(30)}(?:\.{_label(30)}){{4,7}})"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
_EMAIL = rf"{_ATOM}{{1,32}}(?:\.{_ATOM}{{1,20}}){{0,3}}@(?:{_label(32)}\.){{1,4}}[a-zA-Z]{{2,12}}"


def _uri(letters: str, *, relative: bool) -> str:
    """RFC 3986, with further `letters` for an IRI."""

    def char(marks: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{marks}-]|%{_HEX}{{2}})"

    path, query = f"{char(':@/')}*", f"{char(':@/?')}*"
    authority = rf"//(?:{char(':')}*@)?(?:{char('')}*|\[{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}\])(?::\d{{1,5}})?"
    rooted = f"{authority}(?:/{path})?|/(?:{char(':@')}{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:(?:{rooted}|{char(':@')}{path})?"
    if relative:
        start += f"|{rooted}|{char('@')}+(?:/{path})?|"
    return rf"(?:{start})(?:\?{query})?(?:#{query})?"


_IRI_LETTERS = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,3}|\*)?"
_URI_TEMPLATE = rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"

# Regular expressions are not a regular language. These have groups one deep, and only the usual ranges.
_REGEX_ESCAPE = r"\\[dDwWsSnrt.*+?()\[\]{}|^$\\/]"
_REGEX_CLASS = rf"\[\^?(?:a-z|A-Z|a-f|A-F|0-9|1-9|[\w .,:@/+*?!#%=]|{_REGEX_ESCAPE})+-?\]"
_REGEX_ATOM = rf"(?:[^\\()\[\]{{}}*+?|^$]|{_REGEX_ESCAPE}|{_REGEX_CLASS})"
_REGEX_COUNT = r"(?:[*+?]\??|\{\d{1,3},?\}|\{[01],[1-9]\d{0,2}\}|\{\d,[1-9]\d{1,2}\})?"
_REGEX_FLAT = f"(?:{_REGEX_ATOM}{_REGEX_COUNT}|[|^$])"
_REGEX = rf"(?:{_REGEX_FLAT}|\((?:\?:)?{_REGEX_FLAT}*\){_REGEX_COUNT})*"

_ANY = "(?s:.*)"
_SCHEME = f"[a-zA-Z][a-zA-Z0-9+.-]*:{_ANY}"

FORMATS = {
    "date": Format(_DATE, r"\d{4}-\d\d-\d\d"),
    "time": Format(_TIME, rf"\d\d:\d\d:{_ANY}"),
    "date-time": Format(f"{_DATE}T{_TIME}", rf"\d{{4}}-\d\d-\d\d[Tt\s]{_ANY}"),
    "duration": Format(_DURATION, f"[+-]?[Pp]{_ANY}"),
    "email": Format(_EMAIL, f"{_ANY}@{_ANY}"),
    "idn-email": Format(_EMAIL, f"{_ANY}@{_ANY}"),
    "hostname": Format(_HOSTNAME, r"[\w.-]+"),
    "idn-hostname": Format(_HOSTNAME, "[^ :/@]+"),
    "ipv4": Format(_IPV4, r"\d+\.\d+\.\d+\.\d+"),
    "ipv6": Format(_ipv6(), f"{_HEX}*:{_HEX}*:{_ANY}"),
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", "(?:urn:uuid:)?[0-9a-fA-F-]{32,}"),
    "uri": Format(_uri("", relative=False), _SCHEME),
    "uri-reference": Format(_uri("", relative=True), "[^ ]*"),
    "iri": Format(_uri(_IRI_LETTERS, relative=False), _SCHEME),
    "iri-reference": Format(_uri(_IRI_LETTERS, relative=True), "[^ ]*"),
    "uri-template": Format(_URI_TEMPLATE, _ANY),
    "json-pointer": Format(_POINTER, _POINTER),
    "relative-json-pointer": Format(rf"(?:0|[1-9]\d{{0,8}})(?:#|{_POINTER})", rf"\d{_ANY}"),
    "regex": Format(_REGEX, _ANY),
}
# pydantic's names for a UUID of one version.
FORMATS |= {
    f"uuid{version}": Format(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}", _ANY)
    for version in range(1, 9)
}
