"""The program that runs chat templates, in the dialect of Jinja that transformers defines.

`template.py` starts it as a script, so it imports nothing of the package. Each line of its input is a JSON request,
`[template, variables]`, and gets one line of output: `{"text": ...}` or `{"error": ...}`.
"""

import datetime
import functools
import json
import signal
import sys
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

# Real templates take a fraction of a second to compile and a few megabytes, and add some thousands of characters.
MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 1 << 30
MAX_ADDED_CHARACTERS = 1_000_000


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter would sort the keys, and escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, {"raise_exception": _refuse, "strftime_now": _now})


def _render(request: str) -> str:
    template, variables = json.loads(request)
    pieces, room = [], len(request) + MAX_ADDED_CHARACTERS
    for piece in _compile(template).generate(variables):
        room -= len(piece)
        if room < 0:
            raise ValueError(f"it adds more than the limit of {MAX_ADDED_CHARACTERS:,} characters to the messages")
        pieces.append(piece)
    return "".join(pieces)


def _answer(request: str) -> dict[str, str]:
    try:
        return {"text": _render(request)}
    except MemoryError:
        return {"error": f"it needs more than the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory"}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:  # a template is a program, and can raise anything
        return {"error": str(error)[:500] or type(error).__name__}


def main() -> None:
    if sys.platform == "linux":  # other systems do not enforce this limit
        import resource

        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if not 0 <= inherited <= MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard))
    for request in sys.stdin:
        if sys.platform != "win32":
            # Without a handler, the timer's signal ends the process even in the middle of one long operation.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    main()
