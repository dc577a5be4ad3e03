"""Which ops a plug-in takes from its engine: `KMINT_OPS`, less what `all` should not displace."""

from collections.abc import Iterable

import torch

OPS = (
    "linear",
    "linear_fp8",
    "bmm",
    "route",
    "moe",
    "rms_norm",
    "act_and_mul",
    "sample",
    "softmax_topk",
    "rotary",
    "attention",
    "linear_4bit",
    "moe_4bit",
    "all_reduce",
)

# `all` takes nothing away. The 4-bit ops rule out weight updates, and `all_reduce` moves more bytes.
_NOT_IN_ALL = {"linear_4bit", "moe_4bit", "all_reduce"}

# These have tuned kernels only on Hopper. Elsewhere the engine's are faster, or use another precision.
_TUNED_FOR_HOPPER = ("linear", "linear_fp8", "bmm", "moe", "attention")


class Choice:
    """The ops that kmint takes, and the reason for each one that it leaves to the engine."""

    def __init__(self, setting: str) -> None:
        """`setting` is the value of `KMINT_OPS`."""
        names = {name.strip().lower() for name in setting.split(",")} - {""}
        if not names or names - {"all", *OPS}:
            raise ValueError(
                f"KMINT_OPS is {setting!r}; it must be all, or a comma-separated list of {', '.join(OPS)}"
            )
        self.named = names - {"all"}
        self.ops = self.named | (set(OPS) - _NOT_IN_ALL if "all" in names else set())
        self.notes: set[str] = set()  # for the start-up line
        self.is_deterministic = False  # the engine's mode, which its plug-in fills in
        self._reasons: dict[str, str] = {}

    def why_left(self, op: str) -> str | None:
        return None if op in self.ops else self._reasons.get(op, "not chosen")

    def leave(self, ops: Iterable[str], reason: str) -> None:
        for op in self.ops.intersection(ops):
            self.ops.remove(op)
            self._reasons[op] = reason

    def leave_unless_named(self, ops: Iterable[str], reason: str) -> None:
        self.leave(set(ops) - self.named, reason)

    def respect_backend(self, op: str, option: str, backend: str) -> None:
        """`all` does not displace a backend that the user chose with one of the engine's options."""
        if backend != "auto":
            self.leave_unless_named([op], f"{option} {backend}")

    def respect_gpu(self) -> None:
        """Call it once the process has selected its GPU."""
        major, minor = torch.cuda.get_device_capability()
        if major != 9:
            self.leave_unless_named(_TUNED_FOR_HOPPER, "tuned only for Hopper; name it to take it")
            self.notes.add(f"kmint's kernels are not tuned for this GPU (sm_{major}{minor})")
