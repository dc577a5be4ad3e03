"""Lets an engine's Python be imported without its binary extensions and most of its dependencies."""

import importlib.machinery
import sys
import types


class _Anything(type):
    """A class that can be subclassed, called, used as a decorator and named in annotations."""

    def __getattr__(cls, name):
        return _attribute(cls, name)

    def __getitem__(cls, _):
        return cls


def _attribute(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    members = {"__init__": lambda *_, **__: None, "__call__": lambda _, function: function}
    return _Anything(name, (), members | {"__init_subclass__": lambda *_, **__: None})


class _Module(types.ModuleType):
    __getattr__ = _attribute


class _Finder:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def pretend_installed(packages):
    """From now on these packages have every module and every name, and none of them does anything."""
    sys.meta_path.insert(0, _Finder(set(packages)))
