from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            name="Order",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "item",
                    models.CharField(choices=[("tea", "tea"), ("cake", "cake")], max_length=20),
                ),
                ("email", models.EmailField(max_length=254)),
                ("placed", models.DateTimeField(auto_now_add=True)),
                ("total", models.PositiveIntegerField(null=True)),
                ("has_receipt", models.BooleanField(default=False)),
            ],
        ),
    )
