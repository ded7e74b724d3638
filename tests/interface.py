"""The package's public interface as plain data, and the ways in which a later one breaks programs written for it.

Run as a script, it prints the interface of whichever jax_nvfp4 it imports: that is how a release is recorded.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
from unittest import mock

MODULES = ["jax_nvfp4", "jax_nvfp4.linen", "jax_nvfp4.models", "jax_nvfp4.nnx"]
NO_PUBLIC_CONSTRUCTOR = ["Model", "QuantizedWeight"]
FROM_FLAX = {"name", "parent", "scope"}  # which Linen adds to each subclass
OPERATORS = ["__call__", "__rmatmul__"]
POSITIONAL = ["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"]
VARIADIC = ["VAR_POSITIONAL", "VAR_KEYWORD"]


def _default(value):
    """A default, in words that are the same in every process and with every version of JAX and Flax."""
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, type):
        return value.__name__
    return repr(value) if isinstance(value, int | float | str | tuple | type(None) | type(...)) else "an object"


def parameters(function):
    if isinstance(function, type):  # NNX's metaclass hides the constructor's behind (*args, **kwargs)
        return parameters(function.__init__)[1:]
    return [[one.name, one.kind.name, _default(one.default)] for one in inspect.signature(function).parameters.values()]


def _members(cls):
    """Those that this package defines, and not Flax. An attribute has None for its parameters."""
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    defined = {name for base in cls.__mro__ if base.__module__.startswith("jax_nvfp4") for name in vars(base)}
    for name in sorted((fields | defined) - FROM_FLAX):
        if name.startswith("_") and name not in OPERATORS:
            continue
        if name in fields or not inspect.isroutine(method := getattr(cls, name)):
            yield name, None
        else:
            takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
            yield name, parameters(method)[takes_self:]


def signatures():
    """The parameters of every public function, class and method, by dotted name."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) and name not in NO_PUBLIC_CONSTRUCTOR else None
            if isinstance(value, type):
                found |= {f"{path}.{member}": entry for member, entry in _members(value)}
    return found


def commands():
    """The arguments of each command: a flag by its spelling, and a positional one by its place."""
    from jax_nvfp4.__main__ import main

    parse = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with parse as parsing, contextlib.suppress(SystemExit):
        main(["info"])
    [subparsers] = [action for action in parsing.call_args.args[0]._actions if action.nargs == argparse.PARSER]

    found = {}
    for command, parser in subparsers.choices.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        found[command] = {
            name: {
                "takes_a_value": action.nargs != 0,
                "required": action.required,
                "choices": action.choices and list(action.choices),
                "default": action.default,
            }
            for action in parser._actions
            for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]
        }
    return found


def signature_breaks(old, new):
    """Why a call that fits the parameters `old` may fail, or mean something else, with `new`."""
    if old is None or new is None:
        if old != new:
            yield "was a function and is an attribute, or the reverse"
        return
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"has lost {name}"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind and (kind in VARIADIC or new_kind != "POSITIONAL_OR_KEYWORD"):
            yield f"takes {name} as {new_kind}, not {kind}"
        elif kind in (*POSITIONAL, "VAR_POSITIONAL") and new_place != place:
            yield f"has moved {name}"
        if default not in ("required", new_default):
            yield f"has {name}={new_default}, not {default}"
    for name, (_, kind, default) in now.items():
        if default == "required" and kind not in VARIADIC:
            yield f"requires {name}"


def command_breaks(old, new):
    """The same for one command's arguments."""
    for name, was in old.items():
        if name not in new:
            yield f"has lost {name}"
            continue
        now = new[name]
        if now["takes_a_value"] != was["takes_a_value"]:
            yield f"has changed whether {name} takes a value"
        if now["choices"] and not (was["choices"] and set(was["choices"]) <= set(now["choices"])):
            yield f"has fewer choices for {name}"
        if now["default"] != was["default"]:
            yield f"has {name} {now['default']}, not {was['default']}"
    for name, now in new.items():
        if now["required"] and not (name in old and old[name]["required"]):
            yield f"requires {name}"


if __name__ == "__main__":
    entries = signatures() | {f"jax-nvfp4 {command}": arguments for command, arguments in commands().items()}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()) + "\n}")
