"""Replaces an engine's functions, once their source shows that they are the ones a hook was written for."""

import ast
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Function = Callable[..., Any]


@dataclass
class Hook:
    """A replacement for `module:name`. It has the target's parameters, and returns `NotImplemented` to hand a
    call back. Whether it does so must not depend on the batch, or a request's bits would."""

    op: str | None  # None if it serves the plug-in itself
    module: str
    name: str  # of a function, or `Class.method`
    replacement: Function
    if_imported: bool = False  # for a model's file, which only that model's server needs to import
    original: Any = None
    installed: Any = None

    def install(self, package: str) -> None:
        """Wraps the target, also where the modules of `package` have imported it by name."""
        if self.installed or (self.if_imported and self.module not in sys.modules):
            return
        *classes, name = self.name.split(".")
        owner = functools.reduce(getattr, classes, importlib.import_module(self.module))
        target = getattr(owner, name)
        self.original = target.fget if isinstance(target, property) else target

        @functools.wraps(self.original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = self.replacement(*args, **kwargs)
            return self.original(*args, **kwargs) if result is NotImplemented else result

        self.installed = hooked
        setattr(owner, name, property(hooked) if isinstance(target, property) else hooked)
        for module_name, module in list(sys.modules.items()):
            if not classes and module and module_name.startswith(package + "."):
                vars(module).update({key: hooked for key, value in vars(module).items() if value is target})

    def serves(self, instance: object) -> bool:
        """Whether the instance's method is the hooked one, which a subclass may have overridden."""
        method = getattr(type(instance), self.name.rpartition(".")[2], None)
        return method is not None and method is self.installed


@dataclass
class Engine:
    title: str
    package: str
    pinned_version: str  # CI checks the hooks against this version
    hooks: list[Hook] = field(default_factory=list)

    def hook(self, op: str | None, target: str, if_imported: bool = False) -> Callable[[Function], Hook]:
        """A decorator. `target` is `module:name`, without the engine's package."""
        module, name = target.split(":")

        def register(replacement: Function) -> Hook:
            self.hooks.append(Hook(op, f"{self.package}.{module}", name, replacement, if_imported))
            return self.hooks[-1]

        return register

    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def mismatches(self, site: Path, ops: Collection[str]) -> list[str]:
        """What keeps the hooks for these ops from taking, in the engine whose package is in `site`."""
        parse, found = functools.cache(parse_module), []
        for hook in self.hooks:
            if hook.op is None or hook.op in ops:
                mismatch = _mismatch(hook, parse(site, hook.module))
                found += [f"{hook.module}.{hook.name} {mismatch}"] if mismatch else []
        return found

    def check(self, ops: Collection[str]) -> None:
        """Raises unless every hook will take. It only reads source, so it runs before the model loads."""
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise RuntimeError(f"cannot find the source of {self.title}")
        if found := self.mismatches(Path(spec.origin).parents[1], ops):
            raise self._refusal("; ".join(found))

    def install(self, ops: Collection[str]) -> None:
        for hook in self.hooks:
            if hook.op is None or hook.op in ops:
                self.install_one(hook)

    def install_one(self, hook: Hook) -> None:
        try:
            hook.install(self.package)
        except Exception as error:
            raise self._refusal(f"{hook.module}.{hook.name}: {error!r}") from error

    def _refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"cannot plug into {self.title} {self.version()}: {reason}. This kmint was written for "
            f"{self.title} {self.pinned_version}; install that, or leave the op out of KMINT_OPS"
        )


def parse_module(site: Path, module: str) -> list[ast.stmt]:
    """The statements of a module, of which a missing one has none."""
    stem = site.joinpath(*module.split("."))
    for path in stem / "__init__.py", stem.with_suffix(".py"):
        if path.is_file():
            return ast.parse(path.read_bytes()).body
    return []


def _definitions(body: list[ast.stmt], name: str) -> Iterator[ast.FunctionDef]:
    first, _, rest = name.partition(".")
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name == first:
            yield from _definitions(node.body, rest)
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            yield node


def _parameters(arguments: ast.arguments) -> Iterator[tuple[str, ast.expr | None]]:
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(
        [*positional, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg],
        [*defaults, None, *arguments.kw_defaults, None],
        strict=True,
    ):
        if argument:
            yield argument.arg, default


def _mismatch(hook: Hook, body: list[ast.stmt]) -> str | None:
    definitions = list(_definitions(body, hook.name))
    if not definitions:
        return "is missing"
    theirs = dict(_parameters(definitions[-1].args))
    ours = inspect.signature(hook.replacement).parameters
    if list(theirs) != list(ours):
        return f"takes ({', '.join(theirs)}), not ({', '.join(ours)})"
    for name, default in theirs.items():
        if isinstance(default, ast.Constant) and default.value != ours[name].default:
            return f"has the default {name}={default.value!r}"
    return None
