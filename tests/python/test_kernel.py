"""Users' own kernels."""

import ctypes
import struct

import pytest
import torch

import kmint
from kmint._kernel import pack

SOURCE = """
#include "line.h"
extern "C" __global__ void fill(float *out, int count, line f, double shift, const float *optional) {
    extern __shared__ float staged[];
    const int i = (blockIdx.y * gridDim.x + blockIdx.x) * BLOCK + threadIdx.x;
    staged[threadIdx.x] = f.slope * i + f.offset + shift + (optional ? *optional : 0);
    if (i < count)
        out[i] = staged[threadIdx.x];
}
"""
HEADERS = {"line.h": "struct line { float slope, offset; };"}


class Line(ctypes.Structure):
    _fields_ = (("slope", ctypes.c_float), ("offset", ctypes.c_float))


@pytest.fixture
def fill():
    return kmint.Kernel("fill", SOURCE, constants={"BLOCK": 64}, headers=HEADERS)


@pytest.mark.gpu
def test_a_launch_eager_and_in_a_graph(fill):
    out = torch.zeros(256, device="cuda")
    expected = torch.arange(256, device="cuda") * 2 + 1.5
    expected[250:] = 0
    fill.launch((2, 0), 64, out, 250, Line(2, 1), 0.5, None, shared_bytes=256)
    assert not out.any()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill.launch((2, 2), 64, out, 250, Line(2, 1), 0.5, None, shared_bytes=256)
    assert not out.any()
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_manifest_warms_the_same_kernel():
    entry = {"op": "kernel", "name": "fill", "source": SOURCE, "constants": {"BLOCK": 32}, "headers": HEADERS}
    before = kmint.stats()["loaded"]
    kmint.preload({"problems": [entry]})
    assert kmint.stats()["loaded"] == before + 1
    kmint.Kernel("fill", SOURCE, constants={"BLOCK": 32}, headers=HEADERS).load()
    assert kmint.stats()["loaded"] == before + 1


@pytest.mark.gpu
def test_bad_launches_are_errors(fill):
    out = torch.zeros(64, device="cuda")
    with pytest.raises(TypeError, match="got 2 arguments; the kernel takes 5"):
        fill.launch(1, 64, out, 64)
    with pytest.raises(RuntimeError, match="1024 threads"):
        fill.launch(1, 2048, out, 64, Line(), 0.0, None, shared_bytes=8192)


def test_arguments_take_their_parameters_widths():
    values = -2, 3, 0.5, 0.5, None, Line(1, 2)
    expected = struct.pack("<iqfdqff", -2, 3, 0.5, 0.5, 0, 1, 2)
    assert b"".join(pack(values, [4, 8, 4, 8, 8, 8])) == expected
    assert pack((-2, 0.5), None) == (struct.pack("<q", -2), struct.pack("<f", 0.5))
    with pytest.raises(ValueError, match="must fit in 4 bytes"):
        pack([2**32], [4])
    with pytest.raises(TypeError, match="has 8 bytes; its parameter has 4"):
        pack([torch.zeros(1)], [4])
    with pytest.raises(TypeError, match="argument 0 is a str"):
        pack(["1"], [4])


def test_bad_arguments_are_refused_before_anything_loads(fill):
    for grid, block in ((-1, 1), ((1, 1, 1, 1), 1), (2**32 + 1, 1), (1, 0)):
        with pytest.raises(ValueError, match="1 to 3 sizes"):
            fill.launch(grid, block)
    with pytest.raises(ValueError, match="shared_bytes is -1"):
        fill.launch(1, 1, shared_bytes=-1)
    with pytest.raises(ValueError, match="must be on one GPU"):
        fill.launch(1, 1, torch.zeros(1))
