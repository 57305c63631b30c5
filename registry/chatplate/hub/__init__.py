"""Checkpoints on the Hub or in a folder, and the calls that reach the Hub."""
