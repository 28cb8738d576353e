#ifndef NMM_CLI_PRECOMPILE_H
#define NMM_CLI_PRECOMPILE_H

#include "cli/bench_results.h"

/* Compiles, on every core, the kernels that the items need. One that fails does so again, and is
 * reported, when it is measured. */
nmm_status precompile(const settings *s, nmm_context *device, const bench_item *items, int count);

#endif
