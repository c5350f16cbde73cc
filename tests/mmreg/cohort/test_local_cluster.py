import os
import socket
import sys

import pytest
from distributed import Client

from mmreg.cohort.local_cluster import start_local_cluster


def test_local_cluster_rejects_clients_without_its_key():
    with start_local_cluster(verbose=False) as client:
        plain_address = client.cluster.scheduler_address.replace("tls", "tcp")
        with pytest.raises(OSError, match=r"closed|Timed out"):
            Client(plain_address, timeout=1, set_as_default=False)
        with socket.create_connection(("127.0.0.1", client.cluster.scheduler.http_server.port)) as connection:
            connection.sendall(b"GET /json/identity.json HTTP/1.0\r\n\r\n")
            assert b" 404 " in connection.recv(100)


def test_local_workers_are_configured_even_if_added_later(get_process_patches):
    with start_local_cluster(verbose=False) as client:
        client.cluster.scale(2)
        client.wait_for_workers(2, timeout=180)
        patches_by_worker = client.run(get_process_patches)
    expected = {
        "malloc": True,
        "ssl": sys.version_info >= (3, 13),
        "warning_hook": False,
        "warning_filter": False,
    }
    assert list(patches_by_worker.values()) == [expected] * 2


def test_local_cluster_restores_only_the_variables_that_it_sets(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for name in "PYTHONSAFEPATH", "PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_", "__DASK_PARENT_PID":
        monkeypatch.delenv(name, raising=False)
    original_environment = dict(os.environ)
    with start_local_cluster(verbose=False):
        assert os.environ["OMP_NUM_THREADS"] == "1"
        monkeypatch.setenv("UNRELATED_VARIABLE", "kept")
    assert os.environ == original_environment | {"UNRELATED_VARIABLE": "kept"}
