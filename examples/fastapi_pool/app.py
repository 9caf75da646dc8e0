"""CPU-heavy calls from FastAPI, with a timeout that stops them. From this directory:

uvicorn app:api
curl localhost:8000/primes/100000
"""

from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from primes import count_below

import aproc


@asynccontextmanager
async def lifespan(app):
    async with aproc.Pool(2, max_queue=100) as pool:
        yield {"pool": pool}


api = FastAPI(lifespan=lifespan)


@api.get("/primes/{limit}")
async def primes(limit: int, request: Request):
    try:
        return await request.state.pool.call(count_below, limit, timeout=3)
    except aproc.CallTimeout:
        raise HTTPException(504, "that takes too long") from None
    except aproc.PoolFull:
        raise HTTPException(503, "try again later") from None
