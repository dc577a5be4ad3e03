"""Replaces an engine's functions, once their source shows that they are the ones a hook was written for."""

import ast
import functools
import hashlib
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
    """A replacement for `module:name`, with the same parameters.

    It returns `NotImplemented` to hand a call back to the engine. Whether it does so must not depend on the
    batch, or a request's bits would.
    """

    op: str | None  # None if it serves the plug-in itself
    module: str
    name: str  # of a function, or `Class.method`
    replacement: Function
    if_imported: bool = False  # for a model's file, which only that model's server needs to import
    # True leaves the engine's function in place, for one that the engine recognises by its identity. The
    # plug-in gives `installed` to the callers itself.
    detached: bool = False
    # The target's `source_digest`, if the replacement repeats the engine's own logic and not just a kernel.
    # Any other version of the target may do more, so it stays the engine's.
    tested_source: str | None = None
    source_differs: bool = False
    original: Any = None
    installed: Any = None

    def install(self, package: str) -> None:
        """Wraps the target, also where the modules of `package` have imported it by name."""
        if self.installed or self.source_differs or (self.if_imported and self.module not in sys.modules):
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
        if self.detached:
            return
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

    def hook(self, op: str | None, target: str, **options: Any) -> Callable[[Function], Hook]:
        """A decorator. `target` is `module:name`, without the engine's package. `options` are `Hook`'s."""
        module, name = target.split(":")

        def register(replacement: Function) -> Hook:
            self.hooks.append(Hook(op, f"{self.package}.{module}", name, replacement, **options))
            return self.hooks[-1]

        return register

    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def mismatches(self, site: Path, ops: Collection[str]) -> list[str]:
        """What keeps the hooks for these ops from fitting the engine whose package is in `site`.

        It also sets each hook's `source_differs`.
        """
        read, found = functools.cache(read_module), []
        for hook in self._hooks_for(ops):
            source, statements = read(site, hook.module)
            target = next(reversed(list(_definitions(statements, hook.name))), None)
            if mismatch := "is missing" if target is None else _mismatch(hook, target):
                found.append(f"{hook.module}.{hook.name} {mismatch}")
            elif target and hook.tested_source:
                hook.source_differs = source_digest(source, target) != hook.tested_source
        return found

    def check(self, ops: Collection[str]) -> None:
        """Raises unless every hook fits. It only reads source, so it runs before the model loads."""
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise RuntimeError(f"cannot find the source of {self.title}")
        if found := self.mismatches(Path(spec.origin).parents[1], ops):
            raise self._refusal("; ".join(found))

    def install(self, ops: Collection[str]) -> None:
        for hook in self._hooks_for(ops):
            self.install_one(hook)

    def install_one(self, hook: Hook) -> None:
        try:
            hook.install(self.package)
        except Exception as error:
            raise self._refusal(f"{hook.module}.{hook.name}: {error!r}") from error

    def _hooks_for(self, ops: Collection[str]) -> list[Hook]:
        return [hook for hook in self.hooks if hook.op is None or hook.op in ops]

    def _refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"cannot plug into {self.title} {self.version()}: {reason}. This kmint was written for "
            f"{self.title} {self.pinned_version}; install that, or leave the op out of KMINT_OPS"
        )


def read_module(site: Path, module: str) -> tuple[str, list[ast.stmt]]:
    """The text and the statements of a module. A missing one has neither."""
    stem = site.joinpath(*module.split("."))
    for path in stem / "__init__.py", stem.with_suffix(".py"):
        if path.is_file():
            source = path.read_text(encoding="utf-8")
            return source, ast.parse(source).body
    return "", []


def source_digest(source: str, function: ast.FunctionDef) -> str:
    """It hashes the function's text, because the syntax tree changes with Python's version."""
    lines = source.split("\n")[function.lineno - 1 : function.end_lineno]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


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


def _mismatch(hook: Hook, target: ast.FunctionDef) -> str | None:
    theirs = dict(_parameters(target.args))
    ours = inspect.signature(hook.replacement).parameters
    if list(theirs) != list(ours):
        return f"takes ({', '.join(theirs)}), not ({', '.join(ours)})"
    for name, default in theirs.items():
        if isinstance(default, ast.Constant) and default.value != ours[name].default:
            return f"has the default {name}={default.value!r}"
    return None
