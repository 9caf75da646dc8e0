"""What the pool's workers import. Kept apart from app.py, so that they need not load FastAPI."""

from math import isqrt


def count_below(limit):
    return sum(all(n % d for d in range(2, isqrt(n) + 1)) for n in range(2, limit))
