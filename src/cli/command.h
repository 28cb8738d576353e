/* A command, and the flags that commands share. */
#ifndef NMM_CLI_COMMAND_H
#define NMM_CLI_COMMAND_H

#include "shapes/shapes.h"
#include "verify/tester.h"

typedef uint64_t flag_set;

#define FLAG(bit) ((flag_set)1 << (bit))
#define FLAG_SCHEME FLAG(0)
#define FLAG_SHAPE FLAG(1)
#define FLAG_SHAPES FLAG(2)
#define FLAG_DEVICE FLAG(3)
#define FLAG_ARCH FLAG(4)
#define FLAG_DTYPE FLAG(5)
#define FLAG_CONFIG FLAG(6)
#define FLAG_CSV FLAG(7)
#define FLAG_ALL FLAG(8)
#define FLAG_SHARD FLAG(9)
#define FLAG_TIMEOUT FLAG(10)
#define FLAG_FEATURES FLAG(11) /* a switch for each feature of core/operation.h */
#define FLAG_NO_BASELINE FLAG(12)
#define FLAG_NO_MARGINS FLAG(13)
#define FLAG_HELP FLAG(14)
#define FLAG_SAMPLE FLAG(15)
#define FLAG_SEED FLAG(16)
#define FLAG_SECONDS FLAG(17)
#define FLAG_BEST_OF FLAG(18)
#define FLAG_HOLD_OUT FLAG(19)
#define FLAG_SHARE FLAG(20)
#define FLAG_TOLERANCE FLAG(21)
#define FLAG_KEEP FLAG(22)
#define FLAG_LEAVES FLAG(23)
#define FLAG_OUT FLAG(24)
#define FLAG_TREES FLAG(25)
#define FLAG_EXHAUSTIVE FLAG(26)
#define FLAG_EXPERTS FLAG(27)
#define SHARED_FLAGS                                                                               \
    (FLAG_SCHEME | FLAG_SHAPE | FLAG_SHAPES | FLAG_DEVICE | FLAG_ARCH | FLAG_DTYPE | FLAG_CONFIG | \
     FLAG_CSV)

#define MAX_SCHEMES 128

typedef struct settings {
    flag_set given;
    operation operation;
    const char *schemes[MAX_SCHEMES];
    int scheme_count;
    shape_list shapes;
    const char *device, *arch, *config, *csv, *best_of, *out, *trees;
    nmm_dtype dtype;
    int shard, shards; /* `shard` counts from 0 */
    int experts, sample, seed, most_configs, most_leaves;
    double timeout, seconds, tolerance;
    char **words; /* the arguments that are no flags */
    int word_count;
} settings;

typedef struct command {
    const char *name, *summary, *description;
    const char *words; /* how its usage shows them; NULL if it takes none */
    flag_set flags;
    nmm_status (*run)(settings *s);
} command;

extern const command info_command, check_command, bench_command, plan_command, sweep_command,
    fit_command, tune_command, cache_command, recipe_command;

/* `arguments` follow the command's name. */
nmm_status parse_flags(const command *c, int count, char **arguments, settings *s);
/* The name of each, after a space. */
void append_given_options(text *t, const settings *s);
void print_help(const command *c);

#endif
