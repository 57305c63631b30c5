"""A random walk through a grammar, in place of a model."""

import numpy

from chatplate_workers.tooldec.guide import advance

CLOSERS = ['"', "'", "}", "]", ")", ",", "<", "\n", "@a.b"]


def random_walk(guide, request, chooser, limit=400):
    """It leans towards what closes a value, since a uniform walk would hardly ever leave a string."""
    matcher, ids, vocabulary = guide.matcher(request, "\n"), [], guide.vocabulary
    pairs = guide.call_format.pairs
    closers = [*CLOSERS, *([pairs.text[1], guide.call_format.notation.quote] if pairs else [])]
    closers += [guide.call_format.opening.lstrip()[:40], *(guide.call_format.reasoning or [])[1:]]
    closers = [vocabulary.encode(text) for text in closers]
    while len(ids) < limit and not matcher.is_stopped():
        fitting = [one for one in closers if one and matcher.validate_tokens(one) == len(one)]
        if fitting and chooser.random() < 0.45:
            tokens = chooser.choice(fitting)
        else:
            allowed = numpy.frombuffer(matcher.compute_logit_bias(), numpy.uint8).nonzero()[0]
            tokens = [int(chooser.choice(allowed))]
        ids += [token for token in advance(matcher, tokens) if token not in guide.stop_ids]
    return guide.read(request, "", vocabulary.decode(ids), finished=matcher.is_stopped())
