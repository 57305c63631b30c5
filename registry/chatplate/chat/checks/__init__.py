"""Finds the faults that break real templates, by how they render."""
