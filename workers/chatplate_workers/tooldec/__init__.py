"""ToolDec: decoding constrained so that every tool call is valid (arXiv 2310.07075)."""
