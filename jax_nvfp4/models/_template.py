"""Jinja as Hugging Face's chat templates are written for it. Importing this needs the jinja2 package."""

import datetime
import json
from typing import Any, ClassVar, NoReturn

from jinja2 import ext, nodes, parser, sandbox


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


def render(template: str, **variables: Any) -> str:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
    return environment.from_string(template, functions).render(variables)
