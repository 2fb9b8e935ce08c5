"""Gives SGLang empty modules in place of those that it imports, and does not use on a CPU."""

import importlib.machinery
import sys
import types

ABSENT = "sgl_kernel numba torchcodec torchaudio timm outlines tml_renderers deepseek_recipe blobfile"


class Anything(type):
    """A class that has every attribute, and that hands a function back when it is used as a decorator."""

    def __getattr__(cls, name):
        return anything(name)

    def __call__(cls, *args, **kwargs):
        return args[0] if len(args) == 1 and callable(args[0]) else cls


def anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Anything(name, (), {})


class Finder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT.split():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def find_distributions(self, context):
        return [types.SimpleNamespace(version="0")] if context.name in ABSENT.split() else []

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = anything


sys.meta_path.append(Finder())
