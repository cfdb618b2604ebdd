"""Several hosts on one machine: network namespaces, joined by a bridge in one of its own.

    with Network() as network:
        a, b = network.add("a"), network.add("b")
        server = a.start("python", "-m", "http.server", "--bind", a.address)
        b.run("tc", "qdisc", "add", "dev", INTERFACE, "root", "tbf", ...)

The machine's own network is never touched, and no host has a route beyond the bridge.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

INTERFACE = "eth0"  # on every host


@functools.cache
def why_no_network():
    """None if `Network` works here, else a reason to skip."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        return "network namespaces need root, iproute2 and nftables"
    try:
        with Network():
            return None
    except RuntimeError as error:
        return str(error)


def _run(*words, stdin=None):
    words = [str(word) for word in words]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed: {done.stderr.strip()}")
    return done.stdout


class Host:
    def __init__(self, namespace, address):
        self.namespace = namespace
        self.address = address
        self.processes = []

    def __reduce__(self):
        return Host, (self.namespace, self.address)

    def enter(self):
        """Moves the calling thread here for good, with all that it starts from now on."""
        with Path("/run/netns", self.namespace).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")

    def command(self, *words):
        """The command line that runs `words` here. It keeps the process id."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def run(self, *words, stdin=None):
        """A short command's output."""
        return _run(*self.command(*words), stdin=stdin)

    def start(self, *words, **popen_options):
        """A process that lives no longer than the network."""
        self.processes.append(subprocess.Popen(self.command(*words), **popen_options))
        return self.processes[-1]

    def drop_packets_from(self, *others):
        """Silently, as a broken switch would. Call it on both sides for a partition."""
        rules = "".join(f"ip saddr {other.address} drop;" for other in others)
        chain = f"chain input {{ type filter hook input priority 0; {rules} }}"
        self.run("nft", "-f", "-", stdin=f"table ip faults {{\n{chain}\n}}\n")

    def unplug(self):
        self.run("ip", "link", "set", INTERFACE, "down")

    def heal(self):
        self.run("sh", "-c", f"nft flush ruleset && ip link set {INTERFACE} up")


class Network:
    """On leaving the `with` block, its processes are killed and its namespaces removed."""

    def __init__(self):
        self.hosts = []
        self._prefix = f"dyncp-{uuid.uuid4().hex[:8]}"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._switch = self._namespace("switch", address=None)
            self._switch.run("ip", "link", "add", "br0", "up", "type", "bridge")
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add(self, name):
        number = len(self.hosts) + 1
        host = self._namespace(name, f"10.77.0.{number}")
        port = f"port{number}"
        peer = "peer", "name", INTERFACE, "netns", host.namespace
        self._switch.run("ip", "link", "add", port, "type", "veth", *peer)
        self._switch.run("ip", "link", "set", port, "master", "br0", "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
        for interface in ("lo", INTERFACE):
            host.run("ip", "link", "set", interface, "up")
        self.hosts.append(host)
        return host

    def _namespace(self, name, address):
        host = Host(f"{self._prefix}-{name}", address)
        _run("ip", "netns", "add", host.namespace)
        self._cleanup.callback(_remove, host)
        return host


def _remove(host):
    for process in host.processes:
        process.kill()
        process.wait()
    for pid in _run("ip", "netns", "pids", host.namespace).split():  # their children
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _run("ip", "netns", "delete", host.namespace)
