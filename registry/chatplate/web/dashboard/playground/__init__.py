"""What the playground loads, renders and checks. `pages/playground.py` has its routes."""
