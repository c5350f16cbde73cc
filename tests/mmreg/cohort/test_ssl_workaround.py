import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from distributed import Security
from tornado.iostream import SSLIOStream

from mmreg.cohort import ssl_workaround
from mmreg.cohort.ssl_workaround import install_ssl_workaround


def open_tls_connection(security):
    """Return the client's and the server's socket, after their handshake."""
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("client")["ssl_context"]
    client_socket, server_socket = socket.socketpair()
    with ThreadPoolExecutor() as pool:
        server_handshake = pool.submit(server_context.wrap_socket, server_socket, server_side=True)
        return client_context.wrap_socket(client_socket), server_handshake.result()


def test_broken_connection_does_not_break_others():
    async def read_after_broken_pipe():
        security = Security.temporary()
        broken_client, closed_server = open_tls_connection(security)
        client, server = open_tls_connection(security)
        stream = SSLIOStream(server)
        client.send(b"a")
        assert await stream.read_bytes(1) == b"a"
        with broken_client, client, server:
            closed_server.close()
            with pytest.raises(OSError, match=r"Broken pipe|EOF"):
                broken_client.send(b"after close")
            pending_read = stream.read_bytes(1)
            client.send(b"b")
            assert await pending_read == b"b"

    install_ssl_workaround()
    asyncio.run(read_after_broken_pipe())


def test_workaround_is_not_installed_on_python_3_12(monkeypatch):
    original_attributes = dict(vars(SSLIOStream))
    monkeypatch.setattr(ssl_workaround, "sys", SimpleNamespace(version_info=(3, 12, 9)))
    install_ssl_workaround.__wrapped__()
    assert vars(SSLIOStream) == original_attributes
