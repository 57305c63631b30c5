"""Loading a checkpoint, and running it."""
