"""Chat formats, and rendering templates safely."""
