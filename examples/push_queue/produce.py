"""python produce.py COUNT: queue that many notifications."""

import asyncio
import sys

from app import client, queue


async def main(count):
    async with client:
        for number in range(count):
            await queue.put({"device": f"device-{number}", "text": "hello"})


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
