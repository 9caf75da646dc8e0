"""Hosts that reach one Redis and nothing else, by cables that can be cut without a word.

No namespace has a name. Each lasts as long as the processes in it, and its devices go with it, so
runs cannot clash, and the network in which the tests themselves run is never touched.
"""

import os
import shutil
import subprocess

from lab import APROC, until

REDIS = 1  # the last part of its addresses


def can_be_made():
    trial = "ip link add name near type veth peer name far && ip link add name hub type bridge"
    command = ["unshare", "--net", "sh", "-c", f"{trial} && nsenter --net=/proc/self/ns/net true"]
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def ip_address(number):
    return f"192.0.2.{number}"


def mac_address(number):
    return f"02:00:00:00:00:{number:02x}"


class Namespace:
    def __init__(self, lab):
        self._lab = lab
        # It ends when its input does, even if the test is killed.
        self.holder = lab.spawn(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        path = f"/proc/{self.holder.pid}/ns/net"
        until(lambda: os.readlink(path) != os.readlink("/proc/self/ns/net"))
        self.enter = ["nsenter", f"--net={path}"]

    def ip(self, *commands):
        result = self._lab.execute([*self.enter, "ip", "-batch", "-"], input="\n".join(commands))
        assert result.returncode == 0, result.stderr

    def set_up(self, device, number):
        self.ip(
            f"link set dev {device} address {mac_address(number)} up",
            f"address add {ip_address(number)}/24 dev {device}",
        )

    def introduce(self, device, number):
        """With no ARP to go unanswered, a cut never turns into "no route to host"."""
        where = f"lladdr {mac_address(number)} dev {device}"
        self.ip(f"neighbour add {ip_address(number)} {where} nud permanent")


class Host:
    def __init__(self, lab, hub, name, number):
        self.name = name
        self._lab = lab
        self._hub = hub
        self._port = f"port{number}"
        self._inside = Namespace(lab)
        far_end = f"name wire netns {self._inside.holder.pid}"
        hub.ip(f"link add name {self._port} up type veth peer {far_end}")
        self._inside.set_up("wire", number)
        self._inside.introduce("wire", REDIS)
        self.heal()
        hub.introduce("hub", number)

    def run(self, **env):
        env |= {"HOST": self.name, "APROC_RUN_DIR": str(self._lab.dir / f"run-{self.name}")}
        self.master = self._lab.spawn([*self._inside.enter, *APROC, "run"], env=env).up()

    def cut(self):
        """Both ends keep their link, and every packet is dropped."""
        self._hub.ip(f"link set dev {self._port} nomaster")

    def heal(self):
        self._hub.ip(f"link set dev {self._port} master hub")


class Network:
    """Redis, on a bridge."""

    url = f"redis://{ip_address(REDIS)}"

    def __init__(self, lab):
        self._lab = lab
        self._hub = Namespace(lab)
        self._hub.ip(
            "link add name hub type bridge",
            # A bridge with no port loses its link, and Redis would be told.
            "link add name stub up master hub type veth peer name stub-end",
            "link set dev stub-end up",
        )
        self._hub.set_up("hub", REDIS)
        self._number = REDIS
        options = ["--bind", ip_address(REDIS), "--protected-mode", "no", "--save", ""]
        # The socket is for the test to look through. No cut affects it.
        options += ["--unixsocket", lab.dir / "redis.sock"]
        server = lab.spawn([*self._hub.enter, "redis-server", *options])
        until(lambda: "eady to accept" in server.log)

    def add_host(self, name):
        self._number += 1
        return Host(self._lab, self._hub, name, self._number)
