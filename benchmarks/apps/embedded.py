"""A host with a Supervisor, which takes the same signals as a master."""

import asyncio
import signal
import sys

import aproc


async def main():
    received = asyncio.Queue()
    for number in (signal.SIGHUP, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    async with aproc.Supervisor() as supervisor:
        group = await supervisor.start("service:worker", count=int(sys.argv[1]), preload=True)
        while await received.get() == signal.SIGHUP:
            await group.reload()


if __name__ == "__main__":
    asyncio.run(main())
