"""The consumer. It prices each order in the stream, and has Celery send the receipt."""

import django
from django.conf import settings
from django.db import close_old_connections

import aproc

django.setup()

from shop.models import PRICES, Order  # noqa: E402
from shop.tasks import send_receipt  # noqa: E402
from shop.telemetry import tracer  # noqa: E402

orders = aproc.redis.Stream(settings.REDIS_URL, "orders", group="billing", retention="1h")


@tracer.start_as_current_span("bill")
def bill(item):  # a plain def runs on a thread, so it may use the ORM
    close_old_connections()  # as Django does for each request
    order = Order.objects.get(id=int(item.data[b"id"]))
    order.total = PRICES[order.item]
    order.save(update_fields=["total"])
    send_receipt.delay(order.id)


async def worker(ctx):
    await orders.consume(ctx, bill, concurrency=4, timeout=30)


async def backlog():
    return await orders.backlog()
