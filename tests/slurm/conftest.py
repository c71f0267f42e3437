import pytest

from support.slurm_cluster import slurm_cluster


@pytest.fixture(scope="module")
def daemons(skip_outside_ci):
    with slurm_cluster(skip_outside_ci) as cluster:
        yield cluster


@pytest.fixture
def cluster(daemons, tmp_path, monkeypatch):
    """An idle cluster, whose jobs have no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield daemons
    daemons.cancel_all()
    daemons.resume_nodes()
