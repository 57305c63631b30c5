"""`infer` and `verify`, for the command line and the workers alike. torch is imported only if weights are needed."""

from typing import TYPE_CHECKING, Any

from chatplate.chat import sandbox
from chatplate.chat.template import Template
from chatplate.errors import InvalidInputError, UnsupportedModelError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.packaging import packaging_of
from chatplate.report import VERIFIER_VERSION, Report, Verdict
from chatplate_workers.verify.metadata import Options, TemplateUnderTest, read_metadata

if TYPE_CHECKING:
    from chatplate_workers.runtime.model import LanguageModel


def infer(
    checkpoint: Checkpoint,
    options: Options,
    *,
    ignore_template: bool = False,
    model: "LanguageModel | None" = None,
) -> Report:
    checkpoint.require_config()
    if not ignore_template and (source := readable_template(checkpoint)):
        return _report(
            checkpoint,
            verdict=Verdict.HAS_TEMPLATE,
            template=Template(name="shipped", source=source),
            template_origin="shipped",
            packaging=packaging_of(checkpoint, checkpoint.gguf_file),
            reasons=["It ships a template already. Test that with `verify`, or pass --ignore-template."],
        )
    return _examine(checkpoint, None, options, model)


def verify(checkpoint: Checkpoint, template: Template | None, options: Options) -> Report:
    """Tests the given template, or else the one that the checkpoint ships."""
    checkpoint.require_config()
    if template:
        subject = TemplateUnderTest(template, "given")
    elif source := checkpoint.shipped_template:
        subject = TemplateUnderTest(Template(name="shipped", source=source), "shipped")
    else:
        raise InvalidInputError(
            f"{checkpoint.name} ships no template. Give one with --template, or find one with `infer`.",
            code="no_template",
        )
    sandbox.check_compiles(subject.template.source)
    return _examine(checkpoint, subject, options, None)


def readable_template(checkpoint: Checkpoint) -> str | None:
    """The shipped template. None for a gated checkpoint too, which is then reported as `unsupported`."""
    try:
        if checkpoint.gguf_file and isinstance(listed := checkpoint.hub_gguf.get("chat_template"), str) and listed:
            return listed  # which spares downloading the weights
        return checkpoint.shipped_template
    except UnsupportedModelError:
        return None


def _examine(
    checkpoint: Checkpoint, subject: TemplateUnderTest | None, options: Options, model: "LanguageModel | None"
) -> Report:
    origin = subject.origin if subject else "inferred"
    metadata = None
    try:
        options.progress("Reading the card and the lineage", 0.02)
        metadata = read_metadata(checkpoint, options)
        options.progress("Loading the model", 0.05)
        from chatplate_workers.verify.examination import examine

        fields = examine(checkpoint, subject, metadata, options, model)
        packaging = packaging_of(checkpoint, checkpoint.gguf_file)
        return _report(checkpoint, subject=origin, packaging=packaging, gguf_file=checkpoint.gguf_file, **fields)
    except UnsupportedModelError as error:
        untested = metadata.untested_candidates() if metadata else []
        reasons = [str(error)] + [
            f"It was quantized from {parent.name}, and has that model's format. Ask for that one's verdict."
            for parent in (metadata.parents if metadata else [])
            if parent.relation == "quantized"
        ]
        return _report(checkpoint, subject=origin, verdict=Verdict.UNSUPPORTED, reasons=reasons, candidates=untested)


def _report(checkpoint: Checkpoint, **fields: Any) -> Report:
    return Report(model=checkpoint.name, revision=checkpoint.revision, verifier_version=VERIFIER_VERSION, **fields)
