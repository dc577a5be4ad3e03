// Stands in for NVIDIA's primitives, which are assembly. AMD's mean the same, at any width of warp.
#pragma once

#include "primitives/amd.cuh"
