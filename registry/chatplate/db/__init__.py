"""The store: its tables and its sessions."""
