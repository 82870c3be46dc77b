"""Build a folder that verifies and benchmarks CUDA kernels with no network and no compiler."""

import argparse
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import yaml

_ROOT = Path(__file__).parents[1]
_WHEELS: tuple[str, ...] = (
    "iree-base-runtime",
    "numpy",
    "ml_dtypes",
    "psutil",
    "pyyaml",
    "typing_extensions",
)
_WHEELS += ("pydantic", "pydantic_core", "annotated_types", "typing_inspection")
_LARGEST_BYTES = 50_000_000
_RUN = """#!/bin/sh
# Results go to $OUT/gpu.md as they come. Arguments are those of gpu_matmul.py.
set -e
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for wheel in "$here"/wheels/*.whl; do $python -m zipfile -e "$wheel" "$work"; done
$python -m tarfile -e "$here/generated.tar.xz" "$work"
export PYTHONPATH="$here:$work"
$python "$here/benchmarks/gpu_matmul.py" "$work" --output="${OUT:-.}/gpu.md" "$@"
$python "$here/benchmarks/cpu_scaling.py" "$here/scaling" | tee "${OUT:-.}/scaling.md"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cuda-arch", default="sm_90a+ptx85")
    parser.add_argument("--python-version", default="3.12")
    parser.add_argument(
        "--suite", type=Path, help="by default gpu_visit.yaml, and then the CUDA suite"
    )
    parser.add_argument("--max-configs", type=int, default=8)
    options = parser.parse_args()
    folder = options.folder
    if folder.exists():
        raise SystemExit(f"{folder} exists. Remove it, or name another.")
    for name in ("profiler", "benchmarks/gpu_matmul.py", "benchmarks/cpu_scaling.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if name == "profiler" else shutil.copy)(_ROOT / name, folder / name)
    wanted = [f"{name}=={version(name)}" for name in _WHEELS]
    platforms = [
        f"--platform=manylinux{each}_x86_64" for each in ("_2_28", "_2_27", "2014", "2010")
    ]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *platforms]
    subprocess.run(
        [
            *download,
            f"--python-version={options.python_version}",
            f"--dest={folder / 'wheels'}",
            *wanted,
        ],
        check=True,
    )
    suites = (
        [options.suite]
        if options.suite
        else [_ROOT / "benchmarks/gpu_visit.yaml", _ROOT / "manifest/cuda.yaml"]
    )
    entries = [entry for path in suites for entry in yaml.safe_load(path.read_text())["operations"]]
    (folder / "suite.yaml").write_text(yaml.safe_dump({"operations": entries}))
    command, where = (
        Path(sys.executable).with_name("dispatch-profiler"),
        f"--generated-dir={folder}",
    )
    chosen = [
        f"--cuda-arch={options.cuda_arch}",
        f"--suite={folder / 'suite.yaml'}",
        f"--max-configs={options.max_configs}",
    ]
    subprocess.run([command, "generate", where, *chosen], check=True)
    subprocess.run([command, "compile", where], check=True)
    shutil.make_archive(str(folder / "generated"), "xztar", folder, "generated")
    scaling = [sys.executable, _ROOT / "benchmarks/cpu_scaling.py", folder / "scaling"]
    subprocess.run([*scaling, "--rounds=0"], check=True)
    for unneeded in (
        folder / "generated",
        folder / "scaling/generated",
        *folder.rglob("__pycache__"),
    ):
        shutil.rmtree(unneeded)
    (folder / "run.sh").write_text(_RUN)
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    print(f"{size / 1e6:.0f} MB. On the GPU's machine, run: sh {folder}/run.sh")
    sys.exit(size > _LARGEST_BYTES)


if __name__ == "__main__":
    main()
