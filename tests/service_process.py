"""A real `dyncp serve` that a test can kill, freeze and restart at one address."""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import threading


def free_address():
    """A loopback address that refuses connections, until a server is told to listen there.

    Its port stays bound, so that no other test's process is given it by chance.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{reservation.getsockname()[1]}"
    if sys.platform == "linux":  # only Linux lets a server bind beside it
        atexit.register(reservation.close)
    else:
        reservation.close()
    return address


class ServiceProcess:
    """`with ServiceProcess(dataset, "--lookahead", 8) as service:` starts it and waits until ready.

    `prelude` is Python that runs in the service's process first, to inject a fault.
    `host` is one from tests/hosts.py, and `cwd` may hold another release of the code.
    `address` is known before `start`, and no other test can take it between a kill and a restart.
    """

    def __init__(self, *arguments, env=None, prelude="", host=None, cwd=None):
        self.arguments = [str(argument) for argument in arguments]
        self.env = env or {}
        self.prelude = prelude
        self.host, self.cwd = host, cwd
        self.process = None
        self.output = ""  # stdout and stderr of the latest start
        self._changed = threading.Condition()
        self.address = free_address()
        if host:
            self.address = self.address.replace("127.0.0.1", host.address)

    def start(self, wait=True):
        program = f"{self.prelude}\nimport scheduler_service.cli.__main__"
        self.output, self._ended = "", False
        words = [sys.executable, "-c", program, "serve", *self.arguments, "--listen", self.address]
        self.process = subprocess.Popen(
            self.host.command(*words) if self.host else words,
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | self.env,
        )
        self._reader = threading.Thread(target=self._read, args=[self.process.stdout], daemon=True)
        self._reader.start()
        if wait:
            self.wait_for(r"serve: ready")
        return self

    def wait_for(self, pattern, timeout=150):
        """The first match of a regular expression in the service's output."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.output), timeout)
        match = re.search(pattern, self.output)
        assert match, f"the service never printed {pattern!r}:\n{self.output}"
        return match

    def wait(self, timeout=60):
        """Its exit code, once it has ended and all its output is read."""
        code = self.process.wait(timeout)
        self._reader.join(timeout)
        return code

    def kill(self):
        if self.process:
            self.process.kill()
            self.wait()

    def restart(self, wait=True):
        self.kill()
        return self.start(wait)

    def terminate(self):
        """Begins a drain."""
        self.process.terminate()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()

    def __enter__(self):
        try:
            return self if self.process else self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()

    def _read(self, pipe):
        with pipe:
            for line in pipe:
                with self._changed:
                    self.output += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()
