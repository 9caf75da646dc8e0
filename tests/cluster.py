"""A Redis primary, its replica and a Sentinel, on loopback."""

from contextlib import suppress
from typing import NamedTuple

import redis
from lab import Master, fixed_port, until


class Node(NamedTuple):
    server: Master
    client: redis.Redis
    port: int


class Cluster:
    """Sentinel gives up on a primary that has been silent for `down_after` seconds."""

    def __init__(self, lab, down_after):
        self._lab = lab
        self._down_after = down_after
        self._nodes = []

    def __enter__(self):
        try:
            self.primary = self._start(fixed_port())
            self._start_replica(fixed_port())
            self.sentinel = self._start(
                fixed_port(),
                f"sentinel monitor main 127.0.0.1 {self.primary.port} 1",
                f"sentinel down-after-milliseconds main {int(self._down_after * 1000)}",
                flags=["--sentinel"],
            )
            until(self._sentinel_sees_the_replica)
        except BaseException:
            self.__exit__()
            raise
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"
        return self

    def __exit__(self, *_):
        for node in self._nodes:
            self.crash(node)

    def _start(self, port, *lines, flags=()):
        if not flags:
            lines = 'save ""', f"dbfilename {port}.rdb", "repl-diskless-sync-delay 0", *lines
        path = self._lab.write(
            f"{port}.conf", "\n".join([f"port {port}", "bind 127.0.0.1", *lines])
        )
        server = self._lab.spawn(["redis-server", path, *flags])
        self._nodes.append(Node(server, redis.Redis("127.0.0.1", port), port))
        until(lambda: "eady to accept" in server.log or "+monitor" in server.log)
        return self._nodes[-1]

    def _start_replica(self, port):
        self.replica = self._start(port, f"replicaof 127.0.0.1 {self.primary.port}")
        until(lambda: self.replica.client.info()["master_link_status"] == "up")

    def _sentinel_sees_the_replica(self):
        replicas = self.sentinel.client.sentinel_slaves("main")
        return any(each["master-link-status"] == "ok" for each in replicas)

    def crash(self, node):
        node.client.close()
        node.server.process.kill()
        node.server.wait()

    def replicate(self):
        """Wait until the replica has all that the primary has now."""
        # WAIT covers the writes of its own connection, and with them all that came before.
        both = self.primary.client.pipeline(transaction=False)
        until(lambda: both.incr("replicated").wait(1, 1000).execute()[1])

    def fail_over(self):
        """Kill the primary, have Sentinel promote the replica, and bring the first back as one."""
        old, sentinel = self.primary, self.sentinel.client

        def has_begun():
            with suppress(redis.ResponseError):  # until it has fresh news of the replica
                return sentinel.execute_command("SENTINEL", "FAILOVER", "main")

        self.crash(old)
        until(has_begun, 90)
        # A Sentinel that has been kept from the CPU for 2 s does nothing for 30 s.
        until(lambda: sentinel.sentinel_master("main")["port"] == self.replica.port, 90)
        self.primary = self.replica
        self._start_replica(old.port)
