"""Clients of databases, clouds, brokers and HTTP servers."""

from case import Case

CASES = {
    "pycryptodome": Case(
        "Crypto.Random",
        """
        import pickle
        from Crypto.Random import get_random_bytes
        def own(): return {"bytes": pickle.loads(pickle.dumps(get_random_bytes))(8).hex()}
        """,
    ),
    "sqlite3": Case(
        "",
        """
        import sqlite3
        db = sqlite3.connect(":memory:")
        db.execute("create table boots as select hex(randomblob(8)) as id")
        def same(): return db.execute("select count(*) from boots").fetchone()[0]
        def own(): return {"id": db.execute("select id from boots").fetchone()[0]}
        """,
        expect=1,
    ),
    "sqlalchemy": Case(
        "sqlalchemy sqlalchemy.orm psycopg",
        """
        from sqlalchemy import create_engine, func, select
        from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker
        class Base(DeclarativeBase): pass
        class Order(Base):
            __tablename__ = "orders"
            __table_args__ = {"prefixes": ["TEMPORARY"]}
            id: Mapped[int] = mapped_column(primary_key=True)
        engine = create_engine("postgresql+psycopg://")
        Base.metadata.create_all(engine)  # which leaves a connection in the pool
        Session = sessionmaker(engine)
        def same():
            with Session.begin() as session:
                session.add(Order())
                return session.scalars(select(Order.id)).all()
        def own():
            with Session() as session:
                return {"backend": session.scalar(func.pg_backend_pid())}
        """,
        expect=[1],
        server="postgres",
    ),
    "sqlalchemy-asyncpg": Case(
        "sqlalchemy.ext.asyncio asyncpg",
        """
        from sqlalchemy import func
        from sqlalchemy.ext.asyncio import create_async_engine
        engine = create_async_engine("postgresql+asyncpg://")
        async def own():
            async with engine.connect() as connection:
                return {"backend": await connection.scalar(func.pg_backend_pid())}
        async def stop(): await engine.dispose()
        """,
        server="postgres",
    ),
    "psycopg-pool": Case(
        "psycopg psycopg_pool",
        """
        import atexit
        from psycopg_pool import ConnectionPool
        pool = ConnectionPool(min_size=1, open=True)
        atexit.register(pool.close)
        def own():
            with pool.connection() as connection:
                return {"backend": connection.execute("select pg_backend_pid()").fetchone()[0]}
        """,
        server="postgres",
    ),
    "asyncpg-with-a-loop-at-import": Case(
        "asyncpg",
        """
        import asyncio, asyncpg
        async def migrate():
            connection = await asyncpg.connect()
            try:
                return await connection.fetchval("select pg_backend_pid()")
            finally:
                await connection.close()
        first = asyncio.run(migrate())
        async def own():
            async with asyncpg.create_pool(min_size=1) as pool:
                return {"first": first, "backend": await pool.fetchval("select pg_backend_pid()")}
        """,
        server="postgres",
    ),
    "pymongo": Case(
        "pymongo bson",
        """
        from bson import ObjectId
        from pymongo import MongoClient
        client = MongoClient("127.0.0.1", int(os.environ["PORT"]))
        def own():
            made = str(ObjectId())
            return {"the random part of an id": made[8:18]}
        def send(text): client.shop.orders.insert_one({"text": text})
        """,
        server="mongo",
    ),
    "redis": Case(
        "redis",
        """
        import redis
        client = redis.Redis.from_url(os.environ["REDIS_URL"])
        client.ping()
        def own(): return {"connection": client.client_id()}
        def send(text): client.rpush("events", text)
        """,
        server="redis",
    ),
    "redis-asyncio": Case(
        "redis.asyncio",
        """
        import redis.asyncio as redis
        client = redis.Redis.from_url(os.environ["REDIS_URL"])
        async def own(): return {"connection": await client.client_id()}
        async def send(text): await client.rpush("events", text)
        async def stop(): await client.aclose()
        """,
        server="redis",
    ),
    "boto3": Case(
        "boto3 botocore.client",
        """
        import boto3
        s3 = boto3.client("s3", endpoint_url=os.environ["URL"], region_name="us-east-1")
        def same(): return s3.meta.region_name
        def send(text): s3.put_object(Bucket="orders", Key="order", Body=text.encode())
        """,
        expect="us-east-1",
        server="http",
    ),
    "openai": Case(
        "openai",
        """
        from openai import OpenAI
        client = OpenAI(base_url=os.environ["URL"], api_key="fake")
        def same(): return client.max_retries
        def send(text): client.responses.with_raw_response.create(model="any", input=text)
        """,
        server="http",
    ),
    "celery": Case(
        "celery kombu",
        """
        from celery import Celery
        celery = Celery("shop", broker=os.environ["REDIS_URL"].replace("unix", "redis+socket", 1))
        @celery.task
        def ship(text): pass
        def same(): return ship.name
        def own(): return {"reply queue": celery.oid, "task": ship.delay("").id}
        def send(text): ship.delay(text)
        """,
        expect="app.ship",
        server="redis",
    ),
    "kombu": Case(
        "kombu kombu.common",
        """
        from kombu import Connection
        from kombu.common import oid_from
        connection = Connection(os.environ["REDIS_URL"].replace("unix", "redis+socket", 1))
        queue = connection.SimpleQueue("orders")
        def own(): return {"reply queue": oid_from(connection)}
        def send(text): queue.put("", headers={"text": text})
        """,
        server="redis",
    ),
    "pika": Case(
        "pika",
        """
        import pika
        connection = pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", int(os.environ["PORT"])))
        channel = connection.channel()
        def send(text): channel.basic_publish(exchange="", routing_key="orders", body=text)
        def stop(): connection.close()
        """,
        server="amqp",
    ),
    "pyzmq": Case(
        "zmq",
        """
        import zmq
        context = zmq.Context.instance()
        socket = context.socket(zmq.PUSH)
        socket.connect(f"tcp://127.0.0.1:{os.environ['PORT']}")
        def send(text): socket.send_string(text)
        def stop():
            socket.close()
            context.term()
        """,
        server="zmq",
    ),
    "grpcio": Case(
        "grpc",
        """
        import grpc
        channel = grpc.insecure_channel(f"ipv4:127.0.0.1:{os.environ['PORT']}")
        grpc.channel_ready_future(channel).result(30)
        take = channel.unary_unary("/Sink/Take")
        def send(text): take(text.encode(), timeout=30)
        def stop(): channel.close()
        """,
        server="grpc",
    ),
    "google-cloud-pubsub": Case(
        "google.cloud.pubsub_v1 grpc",
        """
        os.environ["PUBSUB_EMULATOR_HOST"] = f"127.0.0.1:{os.environ['PORT']}"
        from google.cloud import pubsub_v1
        publisher = pubsub_v1.PublisherClient()
        def send(text): publisher.publish("projects/shop/topics/orders", text.encode()).result(30)
        def stop(): publisher.stop()
        """,
        server="grpc",
        heavy=True,
    ),
    "requests": Case(
        "requests urllib3",
        """
        import requests
        session = requests.Session()
        first = session.get(os.environ["URL"]).headers["Peer"]
        def same(): return session.get(os.environ["URL"]).headers["Peer"] == first
        def own(): return {"connection": first}
        def send(text): session.post(os.environ["URL"], data=text)
        """,
        expect=True,
        server="http",
    ),
    "httpx": Case(
        "httpx httpcore",
        """
        import httpx
        client = httpx.AsyncClient(base_url=os.environ["URL"])
        async def own(): return {"connection": (await client.get("/")).headers["Peer"]}
        async def send(text): await client.post("/", content=text)
        async def stop(): await client.aclose()
        """,
        server="http",
    ),
    "aiohttp": Case(
        "aiohttp aiohttp.web",
        """
        import aiohttp
        from aiohttp import web
        routes = web.RouteTableDef()
        @routes.get("/")
        async def hello(request): return web.Response(text="hello")
        site = web.Application()
        site.add_routes(routes)
        async def same():
            from aiohttp.test_utils import TestClient, TestServer
            async with TestClient(TestServer(site)) as client:
                return await (await client.get("/")).text()
        async def send(text):
            async with aiohttp.ClientSession() as session, session.post(os.environ["URL"], data=text):
                pass
        """,
        expect="hello",
        server="http",
    ),
    "cryptography": Case(
        "cryptography.fernet jwt argon2",
        """
        import argon2, jwt
        from cryptography.fernet import Fernet
        key, hasher = Fernet.generate_key(), argon2.PasswordHasher(memory_cost=64)
        def same():
            sealed = Fernet(key).encrypt(jwt.encode({"user": 1}, key).encode())
            return jwt.decode(Fernet(key).decrypt(sealed), key, ["HS256"])["user"]
        def own(): return {"key": key.decode(), "hash": hasher.hash("secret")}
        """,
        expect=1,
    ),
}
