"""What `pip` runs to make the wheel: it builds the programs and the extension with Cargo."""

import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FINDER = Path(__file__).with_name("find_libtorch.py")
PROGRAMS = ("gradhive", "gradhive-master", "gradhive-ps", "gradhive-worker")
finder = runpy.run_path(str(FINDER))


def cpu_libtorch(libtorch: Path, loaded: str) -> dict[str, str]:
    """Where in the wheel the libraries go that `ldd` says are `loaded`, with their licences.

    They keep their places beside one another, which is how they find each other.
    """
    packages = libtorch.parent
    paths = (Path(os.path.normpath(path)) for path in re.findall(r"=> (/.+) \(0x", loaded))
    roots = {libtorch: "torch", packages / "nvidia": "nvidia"}
    headers = (libtorch / "include" / name for name in finder["VERSION_HEADERS"])
    places = {
        path: Path(name, path.relative_to(root))
        for path in [*paths, *filter(Path.exists, headers)]
        for root, name in roots.items()
        if path.is_relative_to(root)
    }
    for package in ("torch", "nvidia_cuda_runtime*", "nvidia_cuda_cupti*"):
        for path in packages.glob(f"{package}-*.dist-info/licenses"):
            places[path] = Path("licenses", path.parent.stem)
    return {str(path): f"gradhive/lib/gradhive/{place}" for path, place in places.items()}


class Programs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("error: gradhive has no editable install; leave out -e")
        variables = dict(os.environ)
        # pip hides the environment's own packages from a build.
        own = Path(sysconfig.get_path("platlib"), "torch")
        if finder["version_at"](own) == finder["wanted_version"]():
            variables.setdefault("LIBTORCH", str(own))
        variables.pop("PYTHONPATH", None)

        def run(*command: str | Path) -> bytes:
            done = subprocess.run(command, cwd=self.root, env=variables, stdout=subprocess.PIPE)
            if done.returncode:
                sys.exit(f"error: `{' '.join(map(str, command))}` failed")
            return done.stdout

        run(sys.executable, FINDER.with_name("check_machine.py"))
        libtorch = Path(os.fsdecode(run(sys.executable, FINDER)).strip())
        run("cargo", "build", "--release", "--workspace", "--locked")
        workspace = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))
        built = Path(workspace["target_directory"], "release")
        files = {name: f"gradhive/bin/{name}" for name in PROGRAMS}
        files["libgradhive_python.so"] = "gradhive/_native.abi3.so"
        build_data["force_include"] |= {str(built / name): place for name, place in files.items()}
        # The tests' environments have the right torch, and packing it takes half a minute.
        if not os.environ.get("GRADHIVE_WHEEL_FOR_TESTS"):
            variables["LD_LIBRARY_PATH"] = str(libtorch / "lib")
            loaded = os.fsdecode(run("ldd", built / "gradhive-worker"))
            build_data["force_include"] |= cpu_libtorch(libtorch, loaded)
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
