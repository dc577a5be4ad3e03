"""Which launches in a captured graph are dependent ones, as the driver reports it."""

import ctypes

import pytest
import torch
from checks import randn

import kmint

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")

MOST_EDGES, EDGE_BYTES, TYPE_AT, PROGRAMMATIC = 8, 8, 2, 1


@triton.jit
def _nothing():
    pass


def programmatic_edges(*launches):
    for launch in launches:
        launch()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    sources, targets = (ctypes.c_void_p * MOST_EDGES)(), (ctypes.c_void_p * MOST_EDGES)()
    edges, count = ctypes.create_string_buffer(MOST_EDGES * EDGE_BYTES), ctypes.c_size_t(MOST_EDGES)
    handle, get_edges = (
        ctypes.c_void_p(graph.raw_cuda_graph()),
        ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2,
    )
    assert get_edges(handle, sources, targets, edges, ctypes.byref(count)) == 0
    assert count.value == len(launches) - 1
    return edges.raw[TYPE_AT::EDGE_BYTES].count(PROGRAMMATIC)


def test_a_launch_is_dependent_only_behind_a_kernel_that_releases_it_early():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch came with Hopper")
    x, weight = randn("cuda", 4, 256), randn("cuda", 256, 256)
    plain, own = x.neg_, lambda: kmint.linear(x, weight)

    def foreign():
        _nothing[(1,)](launch_pdl=True)

    assert programmatic_edges(plain, own) == 0
    assert programmatic_edges(plain, own, own, plain, own) == 1
    assert programmatic_edges(plain, foreign, own) == programmatic_edges(plain, foreign) + 1 == 2
