"""Gather into .wheels/ what scripts/gpu_check.sh needs on a machine with no network.

Run it in trapezia's own environment, whose versions it takes. That machine must be x86-64 Linux, with
torch, Triton, transformers and pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trapezia.kernels.triton.assembler import REQUIREMENT as ASSEMBLER

CHECKOUT = Path(__file__).resolve().parents[1]
PRESENT = {"torch", "numpy", "safetensors", "tokenizers", "huggingface-hub", "jinja2", "setuptools"}
# Too large to carry, and the check never imports them. tests/kernels/test_gpu_check.py holds it to that.
UNUSED = {"datasets", "matplotlib", "pyarrow", "scipy", "grpcio", "pillow", "tensorboard-data-server"}
PLATFORMS = (
    "manylinux_2_28_x86_64",
    "manylinux_2_27_x86_64",
    "manylinux_2_17_x86_64",
    "manylinux2014_x86_64",
)
UPSTREAM = "mamba-ssm==2.3.2.post1"
MOST_BYTES = 54 * 10**6  # which leaves the checkout 10 of 64 MB


def needed(requirements: list[str], extras: frozenset[str] = frozenset()) -> set[str]:
    """The installed versions of these packages and of all that they need."""
    pins = set()
    for wanted in map(Requirement, requirements):
        name = canonicalize_name(wanted.name)
        applies = not wanted.marker or any(
            wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        )
        if applies and name not in PRESENT | UNUSED:
            pins.add(f"{name}=={metadata.version(name)}")
            pins |= needed(metadata.requires(name) or [], frozenset(wanted.extras))
    return pins


def pip(*words: str | Path, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *words, "--no-deps"]
    subprocess.run(command, env=os.environ | variables, check=True)


def gather(folder: Path, python: str) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    pins = needed(project["dependencies"])
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={p}" for p in PLATFORMS)]
    # These two come as source. Without their compiled parts they are plain Python, and run anywhere.
    deepspeed = next(pin for pin in pins if pin.startswith("deepspeed=="))
    build = ["wheel", "--no-build-isolation", "--wheel-dir"]
    pip(*build, folder, deepspeed, DS_BUILD_OPS="0")
    pip(*build, folder / "upstream", UPSTREAM, MAMBA_SKIP_CUDA_BUILD="TRUE", MAMBA_FORCE_BUILD="TRUE")
    pip("download", *target, "--dest", folder, *sorted(pins - {deepspeed}))
    with tempfile.TemporaryDirectory() as scratch:  # of the compiler's large wheel, only the assembler
        pip("download", *target, "--dest", scratch, ASSEMBLER)
        with (
            zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel,
            zipfile.ZipFile(folder / "ptxas.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            archive.writestr("ptxas", wheel.read(next(n for n in wheel.namelist() if n.endswith("/ptxas"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="The version of Python on the GPU machine.")
    python, folder = parser.parse_args().python, CHECKOUT / ".wheels"
    shutil.rmtree(folder, ignore_errors=True)  # two versions of a package would be unpacked over each other
    try:
        gather(folder, python)
    except subprocess.CalledProcessError:
        sys.exit(f"error: pip failed, as it says above, so {folder} is incomplete.")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 1e6:.0f} MB for Python {python}. Copy it along with the checkout.")
    if size > MOST_BYTES:
        sys.exit(
            f"error: That is over {MOST_BYTES / 1e6:.0f} MB. Add what the check never imports to UNUSED."
        )


if __name__ == "__main__":
    main()
