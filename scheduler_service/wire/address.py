"""HOST:PORT, as users type it."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from scheduler_service.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:50051"

_FORM = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _FORM.fullmatch(text.strip())
        if not match or int(match["port"]) > 65535:
            raise InputError(
                f"cannot read the address {text!r}; give HOST:PORT with a port up to 65535, "
                "as in 127.0.0.1:50051 or [::1]:50051"
            )
        return cls(match["v6"] or match["name"], int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        """Names other than localhost never count: what they resolve to can change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
