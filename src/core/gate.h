/* Splits a product from its activation and gate, for a back end that runs those as a pass. */
#ifndef NMM_CORE_GATE_H
#define NMM_CORE_GATE_H

#include "core/operands.h"

/* The product that gives the sums, in fp32. */
problem before_gate(const problem *p);
/* The room for those of `m` rows. */
size_t gate_sums_bytes(const problem *p, int64_t m);
/* Takes Y and the residual out of `o`, and puts sums at `room` in Y's place. */
gate_job split_off_gate(const problem *p, operands *o, void *room);

gate_terms gate_terms_of(const operands *o);

#endif
