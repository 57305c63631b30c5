"""Sampling with a generator of one's own, so that a seed fixes the result on any device."""

import torch


def perturbed(logits: torch.Tensor, temperature: float, noise: torch.Generator) -> torch.Tensor:
    """The logits with Gumbel noise added, so that their argmax is a sample at that temperature."""
    gumbel = -torch.empty(logits.shape).exponential_(generator=noise).log()
    return logits / temperature + gumbel.to(logits.device)
