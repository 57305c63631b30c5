"""Benchmarks. docs/verification.md has their current figures."""
