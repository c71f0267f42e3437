import pytest

from support.exports import KINDS, Export


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))
    monkeypatch.setenv("HF_MODULES_CACHE", str(folder))


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    return {kind: Export(tmp_path_factory.mktemp(kind), **settings) for kind, settings in KINDS.items()}


@pytest.fixture(params=KINDS)
def export(request, exports):
    return exports[request.param]


@pytest.fixture
def mamba3(exports):
    return exports["mamba3"]
