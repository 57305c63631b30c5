"""minijinja with Python compatibility, as Rust servers run chat templates."""

import re
from functools import lru_cache
from typing import Any

import minijinja

from chatplate.chat.child import helpers

FUEL = 5_000_000


@lru_cache(maxsize=8)
def _environment(source: str) -> minijinja.Environment:
    # Servers strip the generation tags. A block that is always entered keeps their control of blank space.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
    return minijinja.Environment(
        templates={"template": source},
        filters={"tojson": helpers.to_json},
        globals={"raise_exception": helpers.refuse, "strftime_now": lambda format: helpers.CLOCK.strftime(format)},
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
        fuel=FUEL,
    )


def render(source: str, variables: dict[str, Any], max_chars: int) -> dict[str, Any]:
    try:
        text = _environment(source).render_template("template", **variables)
    except minijinja.TemplateError as error:
        return {"error": error.detail or error.kind, "line": error.line}
    if len(text) > max_chars:
        raise helpers.OutputLimitError
    return {"text": text}
