"""Which of this machine's interfaces leads to the head node."""

import socket

import psutil


def own_address(peer: str) -> str:
    """The source address that the kernel would use. Connecting a UDP socket sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interface_towards(peer: str) -> str | None:
    address = own_address(peer)
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, entries in interfaces if any(each.address.partition("%")[0] == address for each in entries)),
        None,
    )
