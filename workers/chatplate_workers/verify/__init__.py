"""Finds the chat format that a model was trained on. `verdict.py` makes the verdict; start there."""
