"""`interpose serve` as a child of this process."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Union

from . import _worker
from ._http import ServerError

Interceptor = Union[str, "os.PathLike[str]", Callable[..., Any]]


def binary() -> str:
    """Find the program: $INTERPOSE_BIN, else the one that was installed with this package, else one on PATH."""
    if chosen := os.environ.get("INTERPOSE_BIN"):
        return chosen
    here = Path(__file__).parents
    # Beside the package after `pip install --target`; above lib/pythonX.Y/site-packages otherwise.
    folders = [here[1] / "bin", *(p.parent / "bin" for p in here if p.name in ("lib", "lib64"))]
    search = [*map(str, folders), sysconfig.get_path("scripts"), *os.get_exec_path()]
    if found := shutil.which("interpose", path=os.pathsep.join(search)):
        return found
    raise ServerError("the interpose program was not found: install the package with pip, or set INTERPOSE_BIN")


def _plain(value: object) -> str:
    return f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)


# How the values of a dict are spelt, where that is not as plain text.
_QUOTES: dict[str, Callable[[Any], str]] = {"sampling": json.dumps, "models": partial(json.dumps, default=_plain)}


def flags(settings: Mapping[str, Any]) -> list[str]:
    """Spell keyword arguments as flags. A list repeats its flag, and so does a dict, with KEY=VALUE."""
    args = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            quote = _QUOTES.get(name, str)
            value = [f"{key}={quote(item)}" for key, item in value.items()]
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if item is not None:
                args.append(f"--{name.replace('_', '-')}={_plain(item)}")
    return args


class Embedded:
    """A running server. It also ends when this process does, however that comes about."""

    def __init__(self, interceptors: Iterable[Interceptor], model_key: str | None, settings: dict[str, Any]) -> None:
        with ExitStack() as stack:
            specs = _specs(interceptors, stack)
            if isinstance(functions := settings.get("environment"), (list, tuple)):
                settings = {**settings, "environment": stack.enter_context(_worker.serve(functions)).spec}
            defaults = {"listen": "127.0.0.1:0", "allow_runs": True, "drain_timeout": "0s", "log_level": "warn"}
            env = {"INTERPOSE_PYTHON": sys.executable, **os.environ}
            if model_key is not None:
                env["INTERPOSE_MODEL_KEY"] = model_key
            args = [binary(), "serve", "--exit-with-stdin", *flags({"interceptor": specs})]
            # In a session of its own, so that Ctrl-C reaches only Python, which then seals its rollouts in order.
            self.process = subprocess.Popen(
                args + flags({**defaults, **settings}),
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            stack.enter_context(self.process)
            self._last_logs: deque[str] = deque(maxlen=20)
            logs = threading.Thread(target=self._relay_logs, name="interpose-logs", daemon=True)
            logs.start()
            stack.callback(logs.join)
            stack.callback(self.process.terminate)

            assert self.process.stdout
            line = self.process.stdout.readline()
            if not line:
                logs.join()
                raise ServerError("the server did not start:\n" + "".join(self._last_logs).rstrip())
            ready = json.loads(line)
            self.url: str = ready["url"]
            self.admin_key: str = ready.get("admin_key") or env["INTERPOSE_ADMIN_KEY"]
            self.session_key: str | None = ready.get("session_key") or env.get("INTERPOSE_SESSION_KEY")
            self.close = stack.pop_all().close

    def _relay_logs(self) -> None:
        assert self.process.stderr
        for raw in self.process.stderr:
            line = raw.decode(errors="replace")
            self._last_logs.append(line)
            try:
                sys.stderr.write(line)
            except (OSError, ValueError):
                continue  # The pipe must still be emptied, or the server would block on it.


def _specs(interceptors: Iterable[Interceptor], stack: ExitStack) -> list[str]:
    """Return --interceptor values in the order given. Functions that stand together share one worker."""
    if isinstance(interceptors, (str, os.PathLike)) or callable(interceptors):
        raise TypeError("interceptors must be a list")
    specs = []
    for are_functions, items in groupby(interceptors, callable):
        if are_functions:
            specs.append(stack.enter_context(_worker.serve(filter(callable, items))).spec)
        else:
            specs.extend(map(str, items))
    return specs
