"""The least that any preforking manager can do: import, freeze, fork, and fork again on a death."""

import gc
import os
import signal
import sys

import service
import uvloop

children = set()


def fork():
    if not (pid := os.fork()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        uvloop.run(getattr(service, sys.argv[2])())
    children.add(pid)


def stop(*_):
    for pid in children:
        os.kill(pid, signal.SIGTERM)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)


gc.freeze()
signal.signal(signal.SIGTERM, stop)
for _ in range(int(sys.argv[1])):
    fork()
while True:
    children.remove(os.wait()[0])
    fork()
