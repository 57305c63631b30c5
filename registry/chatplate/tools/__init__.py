"""Tool schemas and tool calls."""
