"""Celery's tasks. It finds its broker in CELERY_BROKER_URL."""

import django
from celery import Celery
from django.core.mail import send_mail

django.setup()

from shop.models import Order  # noqa: E402

app = Celery("shop")


@app.task
def send_receipt(order_id):
    # As a Celery worker shuts down, it may put back a task that it has just begun.
    if not Order.objects.filter(id=order_id, has_receipt=False).update(has_receipt=True):
        return
    order = Order.objects.get(id=order_id)
    send_mail(f"Receipt {order.id}", f"One {order.item}: {order.total}", None, [order.email])
