"""Builds the Go program into the wheel, as the `interpose` command itself."""

import os
import shutil
import subprocess
import tempfile

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class GoBinary(BuildHookInterface):
    def initialize(self, version, build_data):
        if not shutil.which("go"):
            raise RuntimeError("building interpose needs Go and a C compiler on PATH; a built wheel needs neither")
        self.scratch = tempfile.TemporaryDirectory()
        binary = os.path.join(self.scratch.name, "interpose")
        # Without a C compiler Go would turn cgo off in silence, and build a program that cannot open its store.
        env = {**os.environ, "CGO_ENABLED": "1"}
        command = ["sh", "cmd/interpose/build", binary, "-s -w"]
        subprocess.run(command, cwd=self.root, env=env, check=True)
        build_data["shared_scripts"][binary] = "interpose"
        build_data["pure_python"] = False
        # The program is tied to this platform, but to no version of Python.
        build_data["tag"] = f"py3-none-{next(platform_tags())}"

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
