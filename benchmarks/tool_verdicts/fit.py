"""Fits the weights of a multinomial logit model, by Newton's method."""

import numpy


def fit(rows, truths, outcomes, penalty):
    """`penalty` is on the squared weights."""
    names = list(max(rows, key=len))
    features = numpy.array([[float(row.get(name, 0)) for name in names] for row in rows])
    targets = numpy.eye(len(outcomes))[[outcomes.index(truth) for truth in truths]]
    weights = numpy.zeros((len(outcomes), len(names)))
    for _ in range(100):
        odds = numpy.exp(features @ weights.T)
        chances = odds / odds.sum(1, keepdims=True)
        gradient = (chances - targets).T @ features + 2 * penalty * weights
        hessian = sum(
            numpy.kron(numpy.diag(one) - numpy.outer(one, one), numpy.outer(row, row))
            for one, row in zip(chances, features, strict=True)
        )
        step = numpy.linalg.solve(hessian + 2 * penalty * numpy.eye(weights.size), gradient.ravel())
        weights -= step.reshape(weights.shape) / 2
    return {
        outcome: {name: round(weight, 3) for name, weight in zip(names, row, strict=True)}
        for outcome, row in zip(outcomes, weights.tolist(), strict=True)
    }
