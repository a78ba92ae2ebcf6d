"""Refuses to open the API or Ray to strangers, unless the user has said so."""

from raytrain.errors import BadInput
from raytrain.utils.networks import addresses_of, own_public_addresses


def check_api(host: str | None, *, allow_http: bool) -> None:
    if not host or allow_http:
        return
    if not all(address.is_loopback for address in addresses_of(host)):
        raise BadInput(
            f"at --host {host}, other machines would send their tokens in the clear, since the service "
            "speaks no TLS. Leave --host out, and put a proxy with HTTPS or an SSH tunnel in front. "
            f"On a network that you trust, start it with `raytrain up --host {host} --allow-http`"
        )


def check_ray(head: str, *, allow_public: bool) -> None:
    """Checks a Ray head that listens at this HOST:PORT, or a machine that joins it."""
    if allow_public:
        return
    host = head.rpartition(":")[0]
    if any(address.is_global for address in addresses_of(host)):
        raise BadInput(
            f"{host} is a public address. Ray's traffic is not encrypted, and whoever reads its token can "
            "run anything. Use a private network or a VPN. If a firewall keeps strangers out, add "
            "--allow-public to `raytrain up` and `raytrain node join`"
        )
    public = own_public_addresses()
    if public:
        raise BadInput(
            f"Ray listens on every address of a machine, and this one has the public address {public[0]}. "
            "Once a firewall keeps strangers from its ports, add --allow-public to `raytrain up` or "
            "`raytrain node join`"
        )
