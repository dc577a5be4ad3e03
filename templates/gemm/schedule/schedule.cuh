// A schedule says which tile of the output comes next. It offers:
//
//   Tile                                   where a tile starts in the output, and rows_end(p), where the rows
//                                          that it may write end
//   prepare_schedule(p, table, height)     called by the whole block, ahead of a barrier. It may wait for the
//                                          previous kernel and read device memory, and keeps what it learns
//                                          at `table`, in shared memory
//   tile_count(p, table)                   how many tiles there are, which may be none
//   tile_at(p, table, index, height, width)
#pragma once

#include "gemm/problem.cuh"

#if MAX_GROUPS
#include "gemm/schedule/grouped.cuh"
#else
#include "gemm/schedule/dense.cuh"
#endif
