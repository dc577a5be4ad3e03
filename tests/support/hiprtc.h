/* For tests that need the real hipRTC. */
#pragma once

#include "backend/backend.h"

/* Skips the test without hipRTC or, under KMINT_REQUIRE_HIPRTC=1, fails it. Otherwise it sets KM_ROCM to the
 * prefix that hipRTC is installed in, and puts that prefix's LLVM tools first on PATH. */
const km_compiler_info *km_need_hiprtc(void);
