"""One worker as a program, for the managers that start programs."""

import sys

import service
import uvloop

uvloop.run(getattr(service, sys.argv[1])())
