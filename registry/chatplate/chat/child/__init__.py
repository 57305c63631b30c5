"""The process in which untrusted templates are compiled and rendered. sandbox.py starts it.

It imports nothing else of Chatplate's, so that it starts fast and holds no secrets.
"""
