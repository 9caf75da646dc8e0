"""The cron job. It mails the last day's takings."""

from datetime import timedelta

import django
from django.core.mail import send_mail
from django.db.models import Sum
from django.utils import timezone

django.setup()

from shop.models import Order  # noqa: E402
from shop.telemetry import tracer  # noqa: E402


@tracer.start_as_current_span("report")
def send():
    orders = Order.objects.filter(placed__gte=timezone.now() - timedelta(days=1))
    takings = orders.aggregate(sum=Sum("total", default=0))["sum"]
    send_mail(f"Takings: {takings}", f"From {orders.count()} orders", None, ["owner@shop.example"])
