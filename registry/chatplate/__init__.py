"""Chatplate: a registry of chat templates, each tested against the model's own weights."""
