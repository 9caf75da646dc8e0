import asyncio


async def job():
    pass


if __name__ == "__main__":
    asyncio.run(job())
