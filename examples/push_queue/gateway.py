"""A stand-in for an outside API: slow, and now and then it fails or never answers."""

import asyncio
import random


async def deliver(device, text):
    luck = random.random()
    if luck < 0.005:
        await asyncio.Event().wait()
    await asyncio.sleep(random.uniform(0.02, 0.2))
    if luck < 0.015:
        raise ConnectionError("503 from the gateway")
    print(f"delivered to {device}: {text}")
