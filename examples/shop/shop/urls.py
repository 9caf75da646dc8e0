"""The site. It takes an order, and leaves the rest to the billing workers."""

from django.conf import settings
from django.forms import modelform_factory
from django.http import HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST
from redis import Redis

from shop.models import Order

OrderForm = modelform_factory(Order, fields=["item", "email"])
redis = Redis.from_url(settings.REDIS_URL)


@require_POST
def place(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    redis.xadd("orders", {"id": order.id})
    return JsonResponse({"id": order.id}, status=201)


def up(request):
    Order.objects.first()  # fails if the code is ahead of the database
    return HttpResponse("up")


def trigger_error(request):
    raise RuntimeError("this should show in Sentry")


urlpatterns = [path("orders", place), path("up", up), path("sentry-debug", trigger_error)]
