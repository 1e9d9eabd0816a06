"""From a text to a kernel whose source the tracer can read."""

import functools
import linecache
import zlib


@functools.lru_cache(maxsize=4)
def define(text):
    name = f"<fuzz {zlib.crc32(text.encode())}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    names = {}
    exec(compile(text, name, "exec"), names)
    return names["kernel"]
