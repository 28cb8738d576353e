/* What configs and kernels are made for. A target can be named without a GPU. */
#ifndef NMM_CUDA_TARGET_H
#define NMM_CUDA_TARGET_H

#include <stdbool.h>

#include "nibblemm.h"

#define OLDEST_ARCH 80
#define SHARED_RESERVE 1024 /* of an SM's shared memory, which the system takes for each CTA */

typedef struct target {
    int arch;    /* the compute capability whose code runs, such as 80 */
    int real_sm; /* the one to compile for; another, where `arch` was forced */
    int shared_per_sm;
    int sms;
} target;

/* The typical card of an architecture such as "sm_86". */
nmm_status named_target(const char *name, target *t);

/* Whether a card of compute capability `sm` has every instruction that the code of `t` uses. */
bool can_run(int sm, const target *t);

/* Sets `arch` and `processors`. */
void describe_target(const target *t, nmm_device_info *info);

/* wgmma runs on no other generation. */
static inline bool is_hopper(const target *t) { return t->arch == 90; }
/* From sm_100 to sm_110, mma.sync emulates fp8: it converts both operands to fp16 at each use. */
static inline bool multiplies_fp8(const target *t) {
    return t->arch == 89 || is_hopper(t) || t->arch >= 120;
}
static inline bool overlaps_launches(const target *t) { return t->arch >= 90; }

#endif
