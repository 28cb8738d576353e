#include "cuda/target.h"

#include <stdio.h>
#include <strings.h>

#include "base/error.h"

nmm_status named_target(const char *name, target *t) {
    static const struct {
        const char *name;
        int arch, shared_kib, sms;
    } known[] = {
        {"sm_80", 80, 164, 108},   {"sm_86", 86, 100, 84},    {"sm_87", 87, 164, 16},
        {"sm_89", 89, 100, 128},   {"sm_90a", 90, 228, 132},  {"sm_90", 90, 228, 132},
        {"sm_100", 100, 228, 148}, {"sm_103", 103, 228, 148}, {"sm_110", 110, 228, 20},
        {"sm_120", 120, 100, 170}, {"sm_121", 121, 100, 48},
    };
    for (int i = 0; i < COUNT_OF(known); i++) {
        if (strcasecmp(name, known[i].name) != 0) continue;
        *t = (target){known[i].arch, known[i].arch, known[i].shared_kib * 1024, known[i].sms};
        return NMM_OK;
    }
    return REFUSE("arch: \"%.64s\" is unknown; a GPU takes sm_80, sm_86, sm_87, sm_89, sm_90a, "
                  "sm_100, sm_103, sm_110, sm_120 or sm_121",
                  name);
}

bool can_run(int sm, const target *t) {
    if (is_hopper(t)) return sm == 90;
    /* Blackwell's code uses nothing that Hopper lacks, so a Hopper card can check it. */
    return sm >= (t->arch > 90 ? 90 : t->arch);
}

void describe_target(const target *t, nmm_device_info *info) {
    (void)snprintf(info->arch, sizeof info->arch, "sm_%d%s", t->arch, is_hopper(t) ? "a" : "");
    info->processors = t->sms;
}
