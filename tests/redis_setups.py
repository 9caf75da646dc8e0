"""Redis with a Sentinel, and Redis Cluster, on loopback."""

import socket
import time
from contextlib import suppress
from typing import NamedTuple

import redis
from lab import Master, fixed_port, until


class Node(NamedTuple):
    server: Master
    client: redis.Redis
    port: int


class SentinelSetup:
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


class ClusterSetup:
    """Three primaries with a third of the slots each, and a replica of the one that has `key`."""

    def __init__(self, lab, key):
        self._lab, self._key, self.nodes = lab, key, []

    def __enter__(self):
        try:
            self._form()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            self.crash(node)

    crash = SentinelSetup.crash

    def _start(self):
        port = fixed_port()
        with socket.create_server(("127.0.0.1", port)):
            bus = fixed_port()
        options = {"port": port, "bind": "127.0.0.1", "save": "", "dbfilename": f"{port}.rdb"}
        options |= {"cluster-enabled": "yes", "cluster-port": bus, "cluster-node-timeout": 1500}
        options |= {"cluster-config-file": f"{port}.nodes", "repl-diskless-sync-delay": 0}
        options |= {"cluster-replica-validity-factor": 0, "cluster-allow-replica-migration": "no"}
        words = [word for key, value in options.items() for word in (f"--{key}", value)]
        server = self._lab.spawn(["redis-server", *words])
        until(lambda: "eady to accept" in server.log)
        self.nodes.append(Node(server, redis.Redis("127.0.0.1", port, decode_responses=True), port))
        tell(self.nodes[0], "MEET", "127.0.0.1", port, bus)

    def _form(self):
        for _ in range(4):
            self._start()
        *primaries, self.replica = self.nodes
        for number, node in enumerate(primaries):
            tell(node, "ADDSLOTSRANGE", number * 5462, min(number * 5462 + 5461, 16383))
        self.slot = tell(self.replica, "KEYSLOT", self._key)
        self.primary = primaries.pop(self.slot // 5462)
        self.others = primaries
        until(lambda: all("cluster_state:ok" in tell(node, "INFO") for node in self.nodes))
        tell(self.replica, "REPLICATE", replicated := tell(self.primary, "MYID"))
        until(lambda: self.replica.client.info().get("master_link_status") == "up")
        until(lambda: all(f"slave {replicated}" in tell(node, "NODES") for node in self.nodes))
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)

    def fail_over(self):
        """Kill the primary, once its replica has all that was written before this call."""
        both = self.primary.client.pipeline(transaction=False)
        until(lambda: both.incr(f"{{{self._key}}}:replicated").wait(1, 1000).execute()[1])
        self.crash(self.primary)
        self.nodes.remove(self.primary)
        self.primary = self.replica
        until(lambda: self.primary.client.info()["role"] == "master", 90)
        until(lambda: all("cluster_state:ok" in tell(node, "INFO") for node in self.nodes), 90)

    def migrate(self):
        """Move the key's slot to another primary, one key at a time."""
        source, target = self.primary, self.others[0]
        tell(target, "SETSLOT", self.slot, "IMPORTING", tell(source, "MYID"))
        tell(source, "SETSLOT", self.slot, "MIGRATING", heir := tell(target, "MYID"))
        while keys := tell(source, "GETKEYSINSLOT", self.slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            time.sleep(0.05)
        for node in (target, source, self.others[1]):
            tell(node, "SETSLOT", self.slot, "NODE", heir)
        self.primary = target


def tell(node, *words):
    node.client.set_response_callback("CLUSTER", lambda reply, **_: reply)
    return node.client.execute_command("CLUSTER", *words)
