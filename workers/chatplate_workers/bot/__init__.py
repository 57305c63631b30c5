"""The bot that opens pull requests."""
