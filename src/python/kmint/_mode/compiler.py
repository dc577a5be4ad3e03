"""What `torch.compile` does while the mode is on.

Inductor would replace the routed operators with its own code, which varies with the batch. So a traced graph
runs operator by operator. Only `flex_attention` stays compiled: uncompiled, it stores every score.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import dispatch

FLEX_BACKEND = "inductor"


def _is_compiled_flex(node: Node) -> bool:
    """An uncompiled `flex_attention` traces itself through a wrapper, and must take what Inductor cannot."""
    is_flex = node.op == "call_function" and getattr(node.target, "__name__", "") == "flex_attention"
    return is_flex and "_flex_attention_hop_wrapper" not in (node.stack_trace or "")


def _compiled(part: GraphModule) -> Callable[..., Any]:
    output = part.graph.output_node()
    is_single = isinstance(output.args[0], Node)
    if is_single:  # a backend takes only graphs that return tuples
        output.args = (output.args,)
        part.recompile()
    examples = [node.meta["example_value"] for node in part.graph.find_nodes(op="placeholder")]
    compiled: Callable[..., Any] = torch._dynamo.lookup_backend(FLEX_BACKEND)(part, examples)
    return (lambda *inputs: compiled(*inputs)[0]) if is_single else compiled


def _with_compiled_flex(graph: GraphModule) -> GraphModule:
    """`graph`, cut into parts so that each `flex_attention`, with what unpacks its results, is one."""
    from torch.fx.passes.split_module import split_module  # slow to import

    def in_flex(node: Node) -> bool:
        return _is_compiled_flex(node) or any(map(_is_compiled_flex, node.all_input_nodes))

    calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
    parts = {
        node: part for part, (_, nodes) in enumerate(itertools.groupby(calls, in_flex)) for node in nodes
    }
    split: GraphModule = split_module(graph, graph, parts.__getitem__, keep_original_order=True)
    for name, part in list(split.named_children()):
        if isinstance(part, GraphModule) and any(map(_is_compiled_flex, part.graph.nodes)):
            delattr(split, name)
            setattr(split, name, _compiled(part))
    return split


def _backend(graph: GraphModule, _: Sequence[object]) -> Callable[..., Any]:
    if any(map(_is_compiled_flex, graph.graph.nodes)):
        dispatch.left_to_pytorch("compiled flex_attention")
        return _with_compiled_flex(graph).forward
    dispatch.warn_once(
        "functions under torch.compile run their operators eagerly, since compiled code varies with the "
        "batch; allow_compile=True keeps them compiled"
    )
    return graph.forward


def eager_operators() -> AbstractContextManager[Any]:
    stance: AbstractContextManager[Any] = torch.compiler.set_stance(force_backend=_backend)
    return stance
