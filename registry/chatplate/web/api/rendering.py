"""Rendering and checking a template. They store nothing, so they need no token."""

from flask import Blueprint

from chatplate import schemas
from chatplate.chat.checks.fixes import repair
from chatplate.chat.checks.suite import check_template
from chatplate.chat.rendering import Chat, render_chat
from chatplate.errors import InvalidInputError
from chatplate.services import version_reads
from chatplate.web.api.spec import endpoint
from chatplate.web.context import registry
from chatplate.web.limits import rate_limited

routes = Blueprint("rendering", __name__)
TAG = "Rendering and checks"


def _source(choice: schemas.TemplateChoice) -> str:
    if choice.source is not None and choice.template is None:
        return choice.source
    if choice.template is not None and choice.source is None:
        return str(version_reads.find(registry().store, "templates", choice.template).source)
    raise InvalidInputError("Give either `source`, which is Jinja, or `template`, a published template's name.")


@routes.post("/render")
@endpoint(TAG, None, HTTP_200=schemas.Rendered)
@rate_limited()
def render(json: schemas.RenderRequest) -> schemas.Rendered:
    """Write a conversation as a prompt, exactly as transformers does."""
    options = {key: value for key, value in json if key not in schemas.TemplateChoice.model_fields}
    output = render_chat(_source(json), Chat(**options))
    return schemas.Rendered(prompt=output.text, generation_spans=list(map(list, output.spans)))


@routes.post("/check")
@endpoint(TAG, None, HTTP_200=schemas.Checked)
@rate_limited()
def check(json: schemas.CheckRequest) -> schemas.Checked:
    """A template's findings and capabilities. With `fix`, those of its mended source."""
    if not json.fix:
        return schemas.Checked(**dict(check_template(_source(json))))
    repaired = repair(_source(json), None)
    return schemas.Checked(**dict(repaired.result), mended=repaired.mended, fixed_source=repaired.source)
