"""The C sources include each other in one direction, file by file and folder by folder."""

import graphlib
import re

from tests.support.paths import ROOT

SOURCE = ROOT / "native/src"
# A folder may include itself and those before it.
FOLDERS = ["os", "core", "model/panels", "model", "backends/cpu/kernels", "backends/cpu", "backends/cuda"]
FOLDERS += ["backends/cuda/kernels", "backends", "sampler", "grammar"]


def included_by(path):
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        yield from (found for found in (path.parent / name, SOURCE / name) if found.exists())


INCLUDES = {path: set(included_by(path)) for path in SOURCE.rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")}


def rank(path):
    return FOLDERS.index(max((folder for folder in FOLDERS if path.is_relative_to(SOURCE / folder)), key=len))


def test_no_folder_includes_a_later_one():
    edges = [(path, header) for path, headers in INCLUDES.items() for header in headers]
    backwards = {(path.name, header.name) for path, header in edges if rank(header) > rank(path)}
    assert len(edges) > 100 and not backwards


def test_no_modules_include_each_other_in_a_circle():
    """A source file and its header count as one."""
    modules = {}
    for path, headers in INCLUDES.items():
        own = path.with_suffix("")
        modules.setdefault(own, set()).update({header.with_suffix("") for header in headers} - {own})
    assert len(list(graphlib.TopologicalSorter(modules).static_order())) == len(modules)
