"""Fetches an image's URL, within limits, and never from an address that only the server can reach."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any

import aiohttp
from yarl import URL

from dist_engine.media.files import BadImage, check_size

FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    """An IPv6 address that wraps an IPv4 one is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        wrapped = address.ipv4_mapped or address.sixtofour or translated
        if wrapped:
            return is_public(str(wrapped))
        if address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


async def fetch(text: str, allowed_domains: Sequence[str]) -> bytes:
    """With `allowed_domains`, only those hosts are asked, whatever their addresses."""
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            url = URL(text)
            for _ in range(1 + _MAX_REDIRECTS):
                answer = await _get(url, allowed_domains)
                if isinstance(answer, bytes):
                    return answer
                url = answer
    except TimeoutError:
        raise BadImage(f"did not arrive within {FETCH_SECONDS:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise BadImage(f"could not be fetched ({type(error).__name__})") from None
    raise BadImage(f"redirects more than {_MAX_REDIRECTS} times")


async def _get(url: URL, allowed_domains: Sequence[str]) -> bytes | URL:
    """Return the file, or where it has moved. The URL that is checked is the very object that the client gets."""
    if url.scheme not in ("http", "https") or not url.host:
        raise BadImage("is no http, https, data or file URL")
    is_named = any(domain.lower() in (url.host, url.raw_host) for domain in allowed_domains)
    if allowed_domains and not is_named:
        raise BadImage(f"is at {url.host!r:.100}, which --allowed-media-domains does not name")

    def open_socket(address_info: Any) -> socket.socket:
        """Check each address just as it is connected to, so that no second answer from DNS can differ."""
        family, kind, protocol, _, (address, *_) = address_info
        if not (is_named or is_public(address)):
            raise BadImage(
                f"is at {url.host!r:.100}, which is not public. To allow it, add it to --allowed-media-domains"
            )
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(socket_factory=open_socket, happy_eyeballs_delay=None)
    session = aiohttp.ClientSession(connector=connector, auto_decompress=False, headers={"Accept-Encoding": "identity"})
    async with session, session.get(url, allow_redirects=False) as response:
        if response.status in _REDIRECTS and "Location" in response.headers:
            return url.join(URL(response.headers["Location"]))
        if response.status != 200:
            raise BadImage(f"could not be fetched (status {response.status})")
        check_size(response.content_length or 0)
        content = bytearray()
        async for piece in response.content.iter_any():
            content += piece
            check_size(len(content))
        return bytes(content)
