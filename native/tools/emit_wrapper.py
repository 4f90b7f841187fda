"""Write the cffi wrapper of the public header.   usage: emit_wrapper.py HEADER OUT.c"""

import re
import sys
from pathlib import Path

from cffi import FFI

header, out = map(Path, sys.argv[1:])
source = re.sub(r'#include "(.+)"', lambda part: (header.parent / part[1]).read_text(), header.read_text())

ffi = FFI()
# cffi has no preprocessor, so the header keeps to enums and uses directives only for includes.
ffi.cdef(re.sub(r"(?m)^#.*$", "", source))
ffi.set_source("bonsaiq.native._native", f'#include "{header.name}"')
ffi.emit_c_code(str(out))
