"""Joins Lua modules into one script, since Redis has no `require`."""

import re
from graphlib import TopologicalSorter
from importlib.resources import files

from bonsaiq.protocol.record import FORMAT_VERSION
from bonsaiq.queue.keys import OWN_PREFIX, RQ_PREFIX

_SETTINGS = f"return {{ rq_prefix = '{RQ_PREFIX}', own_prefix = '{OWN_PREFIX}', format_version = {FORMAT_VERSION} }}"


def bundle(main: str) -> str:
    """`main` is the source of a module that returns a function. The script takes that function's one argument, and
    gives its result, in msgpack. Modules load afresh in every call. Raises CycleError for a circle of them."""
    sources = {"main": main, "settings": _SETTINGS}
    order: TopologicalSorter[str] = TopologicalSorter()
    unread = ["main"]
    while unread:
        name = unread.pop()
        required = re.findall(r"require\('([\w.]+)'\)", sources[name])
        order.add(name, *required)
        for module in required:
            if module not in sources:
                sources[module] = module_source(module)
                unread.append(module)
    return "\n".join(
        [
            "local modules = {}",
            "local function require(name) return modules[name] end",
            *(f"modules['{name}'] = (function()\n{sources[name]}\nend)()" for name in order.static_order()),
            "return cmsgpack.pack(modules.main(cmsgpack.unpack(ARGV[1])))",
        ]
    )


def module_source(name: str) -> str:
    return (files(__package__) / f"lua/{name.replace('.', '/')}.lua").read_text()
