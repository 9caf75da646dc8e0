"""Lets a WSGI app, which has no lifespan, say when its worker is about to accept."""


def post_worker_init(worker):
    from service import announce

    announce()
