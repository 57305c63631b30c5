"""The text of a grammar for llguidance, made without it."""
