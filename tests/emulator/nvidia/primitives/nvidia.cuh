// Stands in for NVIDIA's primitives, which are assembly. AMD's mean the same, at any width of wave.
#pragma once

#include "primitives/amd.cuh"
