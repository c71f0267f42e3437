import socket

import pytest

from trapezia import ranks
from trapezia.errors import MachineFault


def test_no_port_is_one_that_linux_hands_out_by_itself():
    assert all(1024 < ranks.free_port() < 32768 for _ in range(50))


def test_a_port_that_is_held_is_passed_over(monkeypatch):
    wanted = ranks.free_port(4321)
    with socket.create_server(("127.0.0.1", wanted)):
        assert ranks.free_port(4321) != wanted
        monkeypatch.setattr(ranks, "PORTS", range(wanted, wanted + 1))
        with pytest.raises(MachineFault, match=f"No port from {wanted} to {wanted} is free"):
            ranks.free_port()
