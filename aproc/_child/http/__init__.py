"""Serving in a worker: accepting connections, their limits, and ASGI and WSGI on uvicorn."""
