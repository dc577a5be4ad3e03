/* Keeps exit() from destroying a compiler's static objects while another thread is inside that compiler. */
#pragma once

#include <kmint.h>

/* Bracket each load of a vendor's library and each compile. An exit() meanwhile waits for km_exit_gate_leave.
 * Once the process is exiting, entering fails in every thread but the one that exits, and needs no leaving.
 */
kmint_status km_exit_gate_enter(void);
void km_exit_gate_leave(void);

/* Called after a compile, when the compiler has registered its destructors. It makes an exit() from any
 * thread wait too; until the first compile has ended, only the main thread's does. */
void km_exit_gate_renew(void);

/* Sets the one function that exit() calls before it waits, to stop kmint's own compiling threads. */
void km_exit_gate_on_close(void (*stop)(void));
