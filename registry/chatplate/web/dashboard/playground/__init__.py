"""The playground's loading, rendering and checks. `pages/playground.py` has its routes."""
