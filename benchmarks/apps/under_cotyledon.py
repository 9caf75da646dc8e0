import sys

import cotyledon
import service
import uvloop


class Worker(cotyledon.Service):
    def run(self):
        uvloop.run(service.worker())


if __name__ == "__main__":
    manager = cotyledon.ServiceManager()
    manager.add(Worker, workers=int(sys.argv[1]))
    manager.run()
