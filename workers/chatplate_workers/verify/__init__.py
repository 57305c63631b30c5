"""Finding the chat format that a model was trained on."""
