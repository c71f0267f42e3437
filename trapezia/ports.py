"""A port for ranks to meet at."""

import secrets
import socket
from contextlib import suppress

from trapezia.errors import MachineFault

# Below those that the kernel hands out, one of which any program could get while the ranks start.
PORTS = range(20000, 30000)


def free_port(preference: int | None = None) -> int:
    """One that nothing on this machine holds. Unlike preferences, such as job ids, give unlike ports."""
    first = secrets.randbelow(len(PORTS)) if preference is None else preference
    for offset in range(len(PORTS)):
        port = PORTS[(first + offset * 101) % len(PORTS)]
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise MachineFault(f"No port from {PORTS[0]} to {PORTS[-1]} is free on {socket.gethostname()}.")
