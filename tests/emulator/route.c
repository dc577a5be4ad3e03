/* The router on the emulator, at both widths of warp, against FP64. */
#include "emulator.h"

#include "support/routing.h"

static void check(const char *target, int routers) {
    for (const km_router *router = km_routers; router < km_routers + routers; router++) {
        const kmint_route_args args = km_route_args(router, 21);
        km_emulate(KM_OP_ROUTE, &args, (km_emulation){.target = target, .reversed = router->renormalize});
        km_assert_routed(router, &args);
        km_route_args_free(&args);
    }
}

Test(emulated_route, warp_32) {
    check("sm_86", 3);
}

Test(emulated_route, warp_64) {
    check("gfx942", 5);
}
