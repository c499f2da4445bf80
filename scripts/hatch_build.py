"""What `pip` runs to make the wheel: it builds the programs and the extension with Cargo."""

import json
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

FINDER = Path(__file__).with_name("find_libtorch.py")
PROGRAMS = ("gradhive", "gradhive-master", "gradhive-ps", "gradhive-worker")
finder = runpy.run_path(str(FINDER))


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        others = ["cloudpickle>=3", "numpy", "pyarrow", "tqdm"]
        metadata["dependencies"] = [f"torch=={finder['wanted_version']()}", *others]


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
        run(sys.executable, FINDER)
        run("cargo", "build", "--release", "--workspace", "--locked")
        workspace = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))
        built = Path(workspace["target_directory"], "release")
        files = {name: f"gradhive/bin/{name}" for name in PROGRAMS}
        files["libgradhive_python.so"] = "gradhive/_native.abi3.so"
        build_data["force_include"] |= {str(built / name): place for name, place in files.items()}
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"
