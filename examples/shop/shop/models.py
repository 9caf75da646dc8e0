from django.db import models

PRICES = {"tea": 4, "cake": 6}


class Order(models.Model):
    item = models.CharField(max_length=20, choices=[(name, name) for name in PRICES])
    email = models.EmailField()
    placed = models.DateTimeField(auto_now_add=True)
    total = models.PositiveIntegerField(null=True)  # once it is billed
    has_receipt = models.BooleanField(default=False)
