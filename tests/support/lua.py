"""Runs the queue's Lua modules on their own, in the interpreter that runs them in service."""

import msgpack

from bonsaiq.queue.bundle import bundle


def run_lua(client, main, argument):
    """`main` is the source of a module that returns a function."""
    return msgpack.unpackb(client.eval(bundle(main), 0, msgpack.packb(argument)))


def call_lua(client, module, function, *arguments):
    main = f"return function(args) return (require('{module}').{function}(unpack(args))) end"
    return run_lua(client, main, arguments)
