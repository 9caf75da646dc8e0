"""A push-notification service. From this directory, with a Redis at REDIS_URL:

python produce.py 1000
aproc run app:push -n 4 --backlog-probe app:backlog
"""

import os

import gateway
from redis.asyncio import Redis

import aproc

client = Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost"), decode_responses=True)
queue = aproc.redis.Stream(client, "push", group="senders")


async def send(item):
    await gateway.deliver(item.data["device"], item.data["text"])


async def push(ctx):
    await queue.consume(ctx, send, concurrency=50, timeout=2)


async def backlog():
    return await queue.backlog()
