"""Logging, settings, and libraries that patch the standard one."""

from case import Case

CASES = {
    "loguru-enqueue": Case(
        "loguru",
        """
        from loguru import logger
        logger.add("received", enqueue=True)
        def own():
            seen = []
            sink = logger.add(lambda message: seen.append(message.record["process"].id))
            logger.info("who")
            logger.remove(sink)
            return {"process": seen[0]}
        def send(text): logger.info(text)
        """,
    ),
    "loguru-after-dotenv": Case(
        "loguru dotenv",
        """
        from dotenv import load_dotenv
        load_dotenv()
        from loguru import logger
        logger.add("received")
        def send(text):
            logger.info(text)  # below the level, so this must not make it two
            logger.warning(text)
        """,
        files={".env": "LOGURU_LEVEL=WARNING"},
        left="loguru",
    ),
    "loguru-after-a-redirect": Case(
        "loguru",
        """
        import sys
        sys.stderr = open("errors", "a", buffering=1)
        from loguru import logger  # whose default sink is the stderr of this moment
        def same():
            logger.info(text := probe.mark("live"))
            with open("errors") as file:
                return text in file.read()
        """,
        expect=True,
        left="loguru",
    ),
    "structlog": Case(
        "structlog",
        """
        import structlog, uuid
        structlog.configure(
            processors=[structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()],
            logger_factory=structlog.WriteLoggerFactory(open("received", "a")),
            cache_logger_on_first_use=True,
        )
        structlog.contextvars.bind_contextvars(service="shop", instance=uuid.uuid4().hex)
        log = structlog.get_logger()
        def same(): return structlog.contextvars.get_contextvars()["service"]
        def own(): return {"instance": structlog.contextvars.get_contextvars()["instance"]}
        def send(text): log.info(text)
        """,
        expect="shop",
    ),
    "queue-listener": Case(
        "",
        """
        import atexit, logging, queue
        from logging.handlers import QueueHandler, QueueListener
        records = queue.SimpleQueue()
        logging.basicConfig(level=logging.INFO, handlers=[QueueHandler(records)])
        listener = QueueListener(records, logging.FileHandler("received"))
        listener.start()
        atexit.register(listener.stop)
        def send(text): logging.info(text)
        """,
    ),
    "memory-handler": Case(
        "",
        """
        import logging
        from logging.handlers import MemoryHandler
        logging.root.addHandler(MemoryHandler(100, target=logging.FileHandler("received")))
        def send(text):  # the last stays in the buffer until logging's exit hook
            logging.log(logging.ERROR if "live" in text else logging.WARNING, text)
        """,
    ),
    "dictconfig-between-libraries": Case(
        "requests httpx sqlalchemy",
        """
        import logging.config
        import httpx
        logging.config.dictConfig({
            "version": 1,
            "disable_existing_loggers": True,
            "handlers": {"file": {"class": "logging.FileHandler", "filename": "received"}},
            "root": {"level": "INFO", "handlers": ["file"]},
        })
        import requests, sqlalchemy
        def same():
            loggers = map(logging.getLogger, ["httpx", "urllib3", "urllib3.connectionpool", "sqlalchemy"])
            return [[each.disabled, each.level, len(each.handlers)] for each in loggers]
        def send(text):
            logging.getLogger("httpx").warning(text)  # disabled, so this must not make it two
            logging.getLogger("urllib3.connectionpool").warning(text)
        """,
        left="requests sqlalchemy",
    ),
    "a-level-before-the-import": Case(
        "sqlalchemy",
        """
        import logging
        logging.basicConfig(filename="received")
        logging.getLogger("sqlalchemy").setLevel(logging.INFO)
        import sqlalchemy
        def same(): return logging.getLogger("sqlalchemy.engine").getEffectiveLevel()
        """,
        expect=20,
    ),
    "python-json-logger": Case(
        "pythonjsonlogger.json",
        """
        import logging.config
        logging.config.dictConfig({
            "version": 1,
            "formatters": {"json": {"()": "pythonjsonlogger.json.JsonFormatter"}},
            "handlers": {"file": {"class": "logging.FileHandler", "filename": "received", "formatter": "json"}},
            "root": {"level": "INFO", "handlers": ["file"]},
        })
        def same(): return [each.format(logging.makeLogRecord({"msg": "hi"})) for each in logging.root.handlers]
        def send(text): logging.getLogger("shop").info("order", extra={"text": text})
        """,
        expect=['{"message": "hi"}'],
    ),
    "pydantic-settings": Case(
        "pydantic pydantic_settings",
        """
        from uuid import uuid4
        from pydantic import Field
        from pydantic_settings import BaseSettings, SettingsConfigDict
        class Settings(BaseSettings):
            model_config = SettingsConfigDict(env_file=".env", env_prefix="shop_")
            size: int
            instance: str = Field(default_factory=lambda: uuid4().hex)
        settings = Settings()
        def same(): return settings.size
        def own(): return {"instance": settings.instance}
        """,
        expect=7,
        files={".env": "SHOP_SIZE=7"},
    ),
    "a-time-zone-from-dotenv": Case(
        "dotenv dateutil.tz",
        """
        import time
        from dotenv import load_dotenv
        load_dotenv(override=True)
        time.tzset()
        import datetime, dateutil.tz
        def same(): return datetime.datetime(2020, 1, 1, tzinfo=dateutil.tz.tzlocal()).isoformat()
        """,
        expect="2020-01-01T00:00:00+09:00",
        files={".env": "TZ=JST-9"},
    ),
    "gevent": Case(
        "gevent requests",
        """
        from gevent import monkey
        monkey.patch_all()
        import gevent, requests, socket, ssl
        def same():
            from urllib3.util.ssl_ import create_urllib3_context
            calls = [gevent.spawn(requests.get, os.environ["URL"]) for _ in range(2)]
            context = create_urllib3_context()
            return [socket.socket.__module__, type(context).__module__, [call.get().status_code for call in calls]]
        def send(text): gevent.spawn(requests.post, os.environ["URL"], data=text).get()
        """,
        expect=["gevent._socket3", "gevent.ssl", [200, 200]],
        left="requests",
        server="http",
    ),
    "truststore": Case(
        "truststore requests httpx",
        """
        import truststore
        truststore.inject_into_ssl()
        import httpx, requests
        from urllib3.util.ssl_ import create_urllib3_context
        def same():
            contexts = create_urllib3_context(), httpx.create_ssl_context()
            return [isinstance(each, truststore.SSLContext) for each in contexts]
        """,
        expect=[True, True],
        left="requests httpx",
    ),
    "certifi, patched": Case(
        "certifi urllib3 requests",
        """
        import certifi
        certifi.where = lambda: os.path.abspath("company.pem")
        import requests
        def same(): return os.path.basename(requests.adapters.DEFAULT_CA_BUNDLE_PATH)
        """,
        expect="company.pem",
        left="requests",
        files={"company.pem": ""},
    ),
}
