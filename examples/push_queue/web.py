"""The service's front door, and its alarm. aproc.toml runs it beside the consumers."""

import sys

from app import queue
from fastapi import FastAPI

api = FastAPI()


@api.post("/push/{device}", status_code=202)
async def enqueue(device: str, text: str = "hello"):
    await queue.put({"device": device, "text": text})


@api.get("/backlog")
async def backlog():
    return await queue.backlog()


async def page(alert):
    print(f"paging whoever is on call: {alert}", file=sys.stderr)
