/* The one tester of every back end. */
#ifndef NMM_VERIFY_TESTER_H
#define NMM_VERIFY_TESTER_H

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/threads.h"
#include "core/parallel.h"
#include "support/shape.h"
#include "verify/inputs.h"
#include "verify/test_fixture.h"

#define LABEL_BYTES 320

/* What one compiled kernel depends on. Its cases vary all the rest. */
typedef struct trial {
    const char *scheme;
    nmm_dtype scale_dtype, x_dtype, y_dtype;
    uint32_t flags;
    int experts;   /* of a stack; 0 for one weight */
    config config; /* with no name, the trial is of the operations on weights */
    uint64_t seed;
} trial;

typedef struct product_case {
    shape shape;
    value_style style;
    placement x_place, y_place, others_place;
    nmm_dtype dtypes[ROLES]; /* as for random_operands() */
    bool perm, smoothing, stored_x_scale;
    bool odd_rows; /* row 1 of X is zero, and every third row from 2 is not finite */
} product_case;

/* X as most callers have it: contiguous, with no permutation. */
product_case with_dense_x(product_case c);

#define MAX_CASES 16

/* The shapes at the config's edges. Returns how many. */
int derive_cases(const trial *t, nmm_context *device, product_case cases[MAX_CASES]);
/* A case of this shape, with the rest drawn at random. Rounds K up to what a rotation needs. */
product_case draw_case(generator *g, const trial *t, shape size);

/* Both return WRONG_RESULT, or the status of a call that failed, and describe the case in `label`.
 * Call them between begin_case() and end_case(). */
nmm_status test_product(test_fixture *f, const trial *t, const product_case *c,
                        char label[LABEL_BYTES]);
#define WEIGHT_CASES 3
nmm_status test_weight_operations(test_fixture *f, const trial *t, int index,
                                  char label[LABEL_BYTES]);

/* Random weights for each of a format's experts, or one. */
const ref_weight *random_weights(generator *g, const problem *p, value_style style);
/* Some experts get no rows, some ends lie out of order or out of range, and rows may be left. */
nmm_array random_ends(generator *g, int experts, int64_t m);
/* Of the product's rows from `first` on. */
ref_product product_from_row(const ref_product *whole, int64_t first);
nmm_status pack_weights(const test_fixture *f, const ref_product *p, nmm_array *packed);
nmm_status expect_each_expert(const ref_product *p, const nmm_array *y);

/* Steps of test_product(). The first takes only the placements from `c`. */
nmm_status place_product(test_fixture *f, const ref_product *p, const product_case *c,
                         nmm_weight *weight, nmm_call *call);
nmm_status expect_reference(const ref_product *p, const nmm_array *y);
nmm_status run_and_compare(test_fixture *f, const nmm_plan *plan, nmm_call *call,
                           const ref_product *p, const char *label, nmm_array *y);

nmm_status give_workspace(test_fixture *f, const nmm_plan *plan, nmm_call *call,
                          nmm_array *workspace);
nmm_status run_watched(test_fixture *f, const nmm_plan *plan, const nmm_call *call, int runs,
                       const char *label);
nmm_status expect_same_bits(const char *when, const nmm_array *again, const nmm_array *first);
/* `y` is what the whole product gave, on the host. */
nmm_status expect_invariant(test_fixture *f, const trial *t, const product_case *c,
                            const ref_product *p, const nmm_array *y, const char *label);
/* Under NMM_BATCH_INVARIANT or a gate, N and K decide which configs there are. */
bool config_serves(nmm_context *device, const trial *t, shape size);

/* Every config for a format and dtypes. */
nmm_status list_every_config(nmm_context *device, const nmm_problem *given, uint32_t flags,
                             config_list *list);
/* Reads a scheme's name for any K, which it rounds up to what a rotation needs. */
nmm_status parse_rounding_k(const char *scheme, int64_t n, int64_t k, nmm_format *format);

/* ---- Which trials to run ---- */

/* Stands for the trials of the operations on weights, where a config is named. */
#define WEIGHT_TRIALS "weights"

typedef struct cover_options {
    const char *const *schemes; /* NULL: some of every family, and of every suffix */
    int scheme_count;
    const char *config; /* a name or a shell pattern; NULL for any */
    nmm_dtype dtype;    /* of floating-point X and Y; none for all */
    uint32_t flags;     /* that every trial has, beside those that it draws */
    int experts;        /* of every product; 0 leaves a few with a stack, and most without */
    bool all;           /* every config of every scheme, with every dtype of X */
    int shard, shards;  /* `shard` counts from 0; no `shards` for everything */
} cover_options;

typedef struct trial_list {
    trial *items; /* in temporary memory */
    int count;
} trial_list;

nmm_status plan_cover(nmm_context *device, const cover_options *options, trial_list *trials);

/* ---- Running them ---- */

typedef struct trial_result {
    int cases, failures;
} trial_result;

typedef struct suite {
    nmm_context *device;
    trial_list trials;
    const shape *shapes; /* in place of the derived ones, if there are any */
    int shape_count;
    bool bare;             /* as in a test fixture */
    FILE *log;             /* gets each failure at once */
    bool progress;         /* and a line for each tenth of the trials */
    trial_result *results; /* set by run_suite(), in temporary memory; no cases if it never ran */
    trial_result total;
} suite;

/* Runs trials on every core. A wrong result does not stop it, but a fault of the device does. */
nmm_status run_suite(suite *s);

#endif
