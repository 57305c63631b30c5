"""Running verification jobs: each in a process of its own, which its Celery task watches."""
