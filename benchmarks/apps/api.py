from contextlib import asynccontextmanager

from fastapi import FastAPI
from service import announce


@asynccontextmanager
async def lifespan(app):
    announce()
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def root():
    return {"ok": True}
