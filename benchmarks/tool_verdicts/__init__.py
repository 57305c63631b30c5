"""How `tools_verdict` is fitted and scored."""
