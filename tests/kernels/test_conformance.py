"""Every backend that runs on a CPU, against float64. Those of a GPU have files of their own."""

import pytest
import torch

from support.manual import example
from support.scan_cases import CASES, assert_conforms
from trapezia.kernels.backends import BACKENDS, Backend
from trapezia.models.backend import choose_backend
from trapezia.models.config import ModelConfig


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", [name for name, each in BACKENDS.items() if each.auto_on != "cuda"])
def test_matches_the_float64_reference(backend, name):
    assert_conforms(backend, CASES[name])


def test_a_backend_is_one_file_and_one_line(tmp_path, monkeypatch):
    limit = (
        "\n\ndef unsupported(shape, dtype, device):\n    return 'too wide' if shape.d_state > 512 else None\n"
    )
    (tmp_path / "wide_backend.py").write_text(example("wide.py") + limit)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(BACKENDS, "wide", Backend("wide_backend"))
    assert_conforms("wide", next(iter(CASES.values())))
    assert choose_backend(ModelConfig(), "wide", "cpu", torch.float32, training=True) == "wide"
    with pytest.raises(ValueError, match="The wide backend cannot run: too wide"):
        choose_backend(ModelConfig(d_state=1024), "wide", "cpu", torch.float32, training=True)
