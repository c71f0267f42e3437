"""A study of a pretrained video model, on a real cluster."""

import json

import pytest

from support.video_benchmarks import video_mme_files, write_download
from support.video_models import tiny_video_model

pytestmark = pytest.mark.slow


def test_one_submission_reports_the_readouts_of_a_video_model(cli, cluster, tmp_path):
    data = write_download(tmp_path / "Video-MME", video_mme_files())
    small = {"data": str(data), "frames": 2, "readouts": ["exact", "centre"], "ranks": 1}
    study = {
        "extends": "aperture-video-qa",
        "smoke": False,
        "baselines": {"tiny": str(tiny_video_model(tmp_path / "model", "qwen2_5_omni"))},
        "evaluations.mvbench": None,
        **{f"evaluations.video-mme.{flag}": value for flag, value in small.items()},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    (tmp_path / "site.yaml").write_text("{gpus_per_node: 0, cpus_per_rank: 1, cpu_job_cpus: 1}")
    words = "study", "--config=study.yaml", "--out=out", "--slurm", "--site=site.yaml", "--json"
    assert list(cli(*words).json["submitted"]) == ["video-mme-baseline-tiny", "report"]
    cluster.drain(seconds=600)
    assert cli("status", "out", "--json").json["finished"], cli("status", "out").out

    first = json.loads((tmp_path / "out/report.json").read_text())["contrasts"][0]
    assert (first["readout"], first["against"], first["over"], first["units"]) == (
        "exact",
        "centre",
        "clips",
        3,
    )
    assert cli(*words).json["submitted"] == {}
