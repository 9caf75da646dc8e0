# From the top of the clone: docker build -f examples/deploy/Dockerfile -t push:1.0 .
FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /src/
COPY aproc /src/aproc
RUN pip install --no-cache-dir '/src[asgi,metrics,redis]' fastapi

WORKDIR /app
COPY examples/push_queue .
RUN python -m compileall -q .
USER 10001

HEALTHCHECK CMD ["aproc", "health"]
# The exec form makes the master PID 1. It needs no init in front of it.
CMD ["aproc", "run", "web:api", "--asgi", "--bind", "0.0.0.0:8000", "--metrics", "0.0.0.0:9090"]
