"""The Flask app: the REST API and the dashboard."""
