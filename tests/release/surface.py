"""Prints the Python package's public names and their parameters, one to a line."""

import dataclasses
import importlib
import inspect
import pathlib
import sys
from unittest import mock

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "python"))
ABSENT = """ray ray.exceptions ray.util.scheduling_strategies verifiers.v1.clients verifiers.v1.types numpy omegaconf
    openenv.core.harness verl.experimental.agent_loop.agent_loop slime.rollout.sglang_rollout slime.utils.http_utils
    slime.utils.types skyrl.train.config skyrl.train.utils skyrl.train.entrypoints.main_base skyrl.train.generators.base
    skyrl.train.generators.utils skyrl.backends.skyrl_train.utils.sample_support
    skyrl.backends.skyrl_train.inference_servers.engine_utils skyrl.backends.skyrl_train.inference_servers.utils"""
for module in ABSENT.split():
    sys.modules[module] = mock.MagicMock(GeneratorConfig=object, GeneratorInterface=object, BasePPOExp=object)

MADE_BY_USERS = [
    "AssistantMessage",
    "Cluster",
    "Continue",
    "Image",
    "Note",
    "Sampling",
    "Terminate",
    "ToolMessage",
    "Engine",
    "Generation",
    "GroupStream",
    "Rollouts",
    "Sessions",
]


def made_by_users(name):
    """The other classes are handed out by the package, or made by keyword from their fields."""
    return name.rpartition(".")[2] in MADE_BY_USERS


def describe(name, value):
    print("py", name)
    if inspect.isclass(value):
        fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        ours = [vars(c) for c in value.__mro__ if c.__module__.startswith("interpose")]
        for member in {*fields, *(m for c in ours for m in (*c, *c.get("__annotations__", ())))}:
            if not member.startswith("_") or (member == "__init__" and made_by_users(name)):
                describe(f"{name}.{member}", inspect.getattr_static(value, member, None))
    elif inspect.isfunction(value):
        for i, p in enumerate(inspect.signature(value).parameters.values()):
            if p.name != "self" and not p.name.startswith("_"):
                print("py", f"{name}({p.name})", *([i] if p.kind == p.POSITIONAL_OR_KEYWORD else []))


for module in (
    "interpose",
    *(f"interpose.integrations.{name}" for name in ("skyrl", "slime", "trl", "trl_harness", "verl")),
    "interpose.ray",
    "interpose.records",
    "interpose.testing",
    "interpose.trainers",
    "interpose.verifiers",
):
    loaded = importlib.import_module(module)
    for public in loaded.__all__:
        describe(f"{module}.{public}", getattr(loaded, public))
