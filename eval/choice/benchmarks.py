"""How MVBench and Video-MME lay out their files. `questions.py` reads them, and `staging.py` downloads them.

MVBench has a JSON file for each of its 20 tasks, whose records name clips within that task's own folder.
Video-MME has one table of lettered questions about YouTube videos, or the same nested by video.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trapezia.files import glob_paths


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's repository on the hub. Each archive is unpacked in the folder where it lies."""

    name: str
    repositories: Sequence[str]
    questions: str  # a glob
    archives: str  # a glob
    tasks: Sequence[str]  # by which it is reported
    task_noun: str


MVBENCH_TASKS = {
    "star/Charades_v1_480": "action_sequence action_prediction object_interaction",
    "ssv2_video": "action_antonym",
    "Moments_in_Time_Raw/videos": "fine_grained_action",
    "FunQA_test/test": "unexpected_action",
    "clevrer/video_validation": (
        "object_existence moving_direction moving_count moving_attribute counterfactual_inference"
    ),
    "perception/videos": "object_shuffle action_count state_change character_order",
    "sta/sta_video": "action_localization",
    "scene_qa/video": "scene_transition",
    "nturgbd": "fine_grained_pose",
    "vlnqa": "egocentric_navigation",
    "tvqa/frames_fps3_hq": "episodic_reasoning",
}
MVBENCH_FOLDERS = {task: folder for folder, tasks in MVBENCH_TASKS.items() for task in tasks.split()}
MVBENCH_SUPPLEMENT = "data0613"  # holds the few clips that the first archives lacked, in the same folders
MVBENCH_FPS = 3  # of its folders of frames
NTU_TASK = "fine_grained_pose"
NTU_ADVICE = (
    f"{NTU_TASK} is left out: its videos are from NTU RGB+D, whose licence keeps them out of MVBench's "
    "download. Ask the ROSE Lab for those in MVBench_videos_ntu.txt, and name their folder with --clips."
)

MVBENCH = Benchmark(
    "MVBench", ("OpenGVLab/MVBench",), "json/*.json", "video/*.zip", tuple(MVBENCH_FOLDERS), "tasks"
)
VIDEO_MME = Benchmark(
    "Video-MME",
    ("lmms-lab/Video-MME", "lmms-eval/Video-MME"),
    "videomme/*.parquet",
    "videos_chunked_*.zip",
    ("short", "medium", "long"),
    "durations",
)
BENCHMARKS = MVBENCH, VIDEO_MME
YOUTUBE_ID = re.compile(r"(?:[?&]v=|youtu\.be/|/shorts/)([\w-]+)")


def list_question_files(folder: Path) -> list[Path]:
    """List the questions of a benchmark's copy, given its top folder. Any other folder gives none."""
    tasks = glob_paths(MVBENCH.questions, folder)
    is_mvbench = any(path.stem in MVBENCH_FOLDERS for path in tasks)
    return tasks if is_mvbench else glob_paths(VIDEO_MME.questions, folder)


def list_clip_folders(
    benchmark: Benchmark | None, task: str, file: Path, given: Sequence[Path]
) -> list[Path]:
    """List where the clips of a `file` of questions may lie: in the `given` folders, or near the file."""
    folders, top = list(given or [file.parent]), file.parent.parent
    if benchmark is MVBENCH:
        own = MVBENCH_FOLDERS[task]
        roots = [*folders, top / "video"]
        folders = [
            *(root / each for root in roots for each in (own, f"{MVBENCH_SUPPLEMENT}/{own}")),
            *folders,
        ]
    elif benchmark is VIDEO_MME:
        folders += [root / "data" for root in (*folders, top)]
    return list(dict.fromkeys(folders))


def find_benchmark(tasks: Collection[str]) -> Benchmark | None:
    """Find the benchmark that has all these tasks."""
    return next((each for each in BENCHMARKS if set(tasks) <= set(each.tasks)), None)


def label_overall(tasks: Collection[str]) -> str:
    """Name the accuracy over all questions. That is each benchmark's headline, unless a task is missing."""
    if (benchmark := find_benchmark(tasks)) is None:
        return "all questions"
    if len(tasks) == len(benchmark.tasks):
        return benchmark.name
    return f"only {len(tasks)} of {benchmark.name}'s {len(benchmark.tasks)} {benchmark.task_noun}"
