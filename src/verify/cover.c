/* Chooses trials that pair schemes, configs and dtypes without running every combination. */
#include <fnmatch.h>

#include "format/format.h"
#include "verify/tester.h"

/* A GPU kernel takes most of a second to compile, so there each scheme gets only some configs. */
#define GPU_CONFIGS_PER_SCHEME 8
#define INVARIANT_CONFIGS_PER_SCHEME 2
#define STACK_CONFIGS_PER_SCHEME 2
#define GATE_CONFIGS_PER_SCHEME 3
#define QUANTIZE_X_CONFIGS_PER_SCHEME 6
#define MAX_X_DTYPES 5
#define MAX_NAMES (4 * MAX_CONFIGS)

static const char *const default_schemes[] = {"w4a8",
                                              "w4a16-g128",
                                              "w8a8",
                                              "fp8",
                                              "nf4-g128",
                                              "w4a4",
                                              "w4a4-h64",
                                              "w4a8-g32",
                                              "w4a8-g128",
                                              "w4a8-g256",
                                              "w4a8-g64-h2",
                                              "w8a8-h4096",
                                              "fp8-h32",
                                              "fp8-b128",
                                              "fp8-b128-h256",
                                              "fp8a16",
                                              "fp8a16-g64",
                                              "w2a16-g32",
                                              "w2a16-g128-zp",
                                              "w3a16",
                                              "w3a16-g128",
                                              "w3a16-g64-zp",
                                              "w4a16",
                                              "w4a16-zp",
                                              "w4a16-g32-zp",
                                              "w4a16-g256-zp",
                                              "w4a16-g64-h128",
                                              "w8a16",
                                              "w8a16-g32",
                                              "w8a16-g128-zp",
                                              "nf2-g64",
                                              "nf3-g32",
                                              "nf4",
                                              "nf4-g64",
                                              "lut2",
                                              "lut3-g128",
                                              "lut4-g32",
                                              "lut2x2-g64",
                                              "lut3x2-g256",
                                              "lut4x2",
                                              "lut4x2-g128-h512",
                                              "mxfp4",
                                              "nvfp4",
                                              "nvfp4-h16",
                                              "q4_1",
                                              "q5_1",
                                              "q4_k",
                                              "q5_k",
                                              "q6_k",
                                              "w4a8-s24",
                                              "w4a8-g32-s24",
                                              "w4a8-g128-h64-s24",
                                              "w8a8-s24",
                                              "fp8-s24",
                                              "w4a16-g128-s24",
                                              "w4a16-g32-zp-s24"};

typedef struct cover {
    nmm_context *device;
    const cover_options *options;
    trial_list *trials;
    struct {
        uint64_t name;
        int trials;
    } uses[MAX_NAMES];
} cover;

static int *uses_of(cover *c, const config *chosen) {
    uint64_t name = hash_text(chosen->name);
    int slot = 0;
    while (slot < MAX_NAMES - 1 && c->uses[slot].name && c->uses[slot].name != name) slot++;
    c->uses[slot].name = name;
    return &c->uses[slot].trials;
}

static int list_x_dtypes(const cover *c, const family *f, nmm_dtype dtypes[MAX_X_DTYPES]) {
    nmm_dtype only = c->options->dtype;
    nmm_dtype codes = c->options->flags & NMM_QUANTIZE_X_FP8 ? NMM_E4M3 : f->x_codes;
    int count = 0;
    if (codes) dtypes[count++] = codes;
    if (codes == NMM_I4) dtypes[count++] = NMM_I8;
    dtypes[count++] = only ? only : NMM_BF16;
    if (only) return count;
    dtypes[count++] = NMM_F16;
    dtypes[count++] = NMM_F32;
    return count;
}

static nmm_dtype float_dtype(int turn) { return (nmm_dtype)(NMM_BF16 - turn % 3); }

static nmm_dtype scale_dtype(const char *scheme, int turn) {
    nmm_format format;
    bool bytes = parse_scheme(scheme, &format) == NMM_OK && format.scale_dtype == NMM_U8;
    return bytes ? NMM_U8 : float_dtype(turn);
}

/* Trial number `turn` of a scheme. Its dtypes step at different rates, so that their pairs vary. */
static trial vary(const cover *c, const char *scheme, const family *f, int turn) {
    nmm_dtype x_dtypes[MAX_X_DTYPES], only = c->options->dtype;
    int x_count = list_x_dtypes(c, f, x_dtypes), cycle = turn / x_count, step = turn % x_count;
    generator g = {hash_text(scheme) + (uint64_t)turn};
    trial t = {.scheme = scheme,
               .x_dtype = x_dtypes[step],
               .y_dtype = only ? only : float_dtype(step + cycle),
               .scale_dtype = scale_dtype(scheme, step + 2 * cycle + cycle / 3),
               .flags = c->options->flags,
               .experts = c->options->experts,
               .seed = random_bits(&g)};
    if (random_below(&g, 3) == 0) t.flags |= NMM_OVERLAP;
    if (f->x_codes == NMM_E4M3 && random_below(&g, 3) == 0) t.flags |= NMM_FAST_ACCUMULATION;
    EACH_ROLE(role)
        if (operand_rules[role].feature.flag && random_below(&g, 4) == 0 && !t.experts)
            t.flags |= operand_rules[role].feature.flag;
    return t;
}

/* The configs that the options allow for a trial's dtypes and flags. */
static nmm_status allowed_configs(const cover *c, const trial *t, config_list *list) {
    nmm_problem wanted = {.x_dtype = t->x_dtype, .y_dtype = t->y_dtype, .min_m = 1, .max_m = 64};
    /* Under batch invariance, a short K has other configs. */
    int64_t k = t->flags & NMM_BATCH_INVARIANT && t->seed % 3 == 0 ? 512 : 4096;
    TRY(parse_rounding_k(t->scheme, 4096, k, &wanted.format));
    wanted.format.scale_dtype = t->scale_dtype;
    wanted.format.experts = t->experts;
    layout l;
    TRY(format_layout(&wanted.format, &l));
    list->count = 0;
    bool is_asked_for = c->options->schemes && c->options->flags & QUANTIZE_X_FLAGS;
    uint32_t of_x = t->flags & QUANTIZE_X_FLAGS;
    if (of_x && against_quantize_x(&wanted.format, &l, of_x) && !is_asked_for) return NMM_OK;
    TRY(list_every_config(c->device, &wanted, t->flags, list));
    int kept = 0;
    for (int i = 0; i < list->count; i++)
        if (!c->options->config || !fnmatch(c->options->config, list->items[i].name, 0))
            list->items[kept++] = list->items[i];
    list->count = kept;
    return NMM_OK;
}

static void add(cover *c, trial t, const config *chosen) {
    t.config = *chosen;
    c->trials->items[c->trials->count++] = t;
    ++*uses_of(c, chosen);
}

static const config *least_used(cover *c, const config_list *list, uint64_t seed) {
    const config *best = NULL;
    for (int i = 0; i < list->count; i++) {
        /* A prime step from a random start, so that neighbours in the list do not come together. */
        const config *next =
            &list->items[(seed % 1024 + 257 * (uint64_t)i) % (uint64_t)list->count];
        if (!best || *uses_of(c, next) < *uses_of(c, best)) best = next;
    }
    return best;
}

typedef enum cover_pass { SOME_CONFIGS, UNUSED_CONFIGS, EACH_CONFIG } cover_pass;

static nmm_status cover_scheme(cover *c, const char *scheme, cover_pass pass, config_list *list) {
    nmm_format format;
    TRY(parse_rounding_k(scheme, 1, 1, &format));
    const family *f = family_of(format.family);
    nmm_dtype x_dtypes[MAX_X_DTYPES];
    int x_count = list_x_dtypes(c, f, x_dtypes);
    int repeats = c->options->all ? x_count : 1;
    int turns = pass == SOME_CONFIGS ? GPU_CONFIGS_PER_SCHEME : MAX_CONFIGS * repeats;
    for (int turn = 0; turn < turns; turn++) {
        trial t = vary(c, scheme, f, turn);
        TRY(allowed_configs(c, &t, list));
        if (!list->count) continue;
        /* However few the configs, every dtype of X gets a turn. */
        if (pass != SOME_CONFIGS && turn >= list->count * repeats && turn >= x_count) break;
        const config *next = &list->items[turn / repeats % list->count];
        if (pass == SOME_CONFIGS) add(c, t, least_used(c, list, t.seed));
        else if (pass == EACH_CONFIG || !*uses_of(c, next)) add(c, t, next);
    }
    return NMM_OK;
}

/* Batch invariance has a list of configs of its own, and so has a stack. */
static nmm_status cover_other_lists(cover *c, const char *scheme, config_list *list) {
    static const int experts[] = {3, 7, 1, 37};
    nmm_format format;
    TRY(parse_rounding_k(scheme, 1, 1, &format));
    int stacks = c->options->flags & operand_flags() ? 0 : STACK_CONFIGS_PER_SCHEME;
    for (int i = 0; i < INVARIANT_CONFIGS_PER_SCHEME + stacks; i++) {
        trial t = vary(c, scheme, family_of(format.family), MAX_CONFIGS + c->trials->count);
        bool is_stack = i >= INVARIANT_CONFIGS_PER_SCHEME;
        if (!is_stack || t.seed % 5 == 0) t.flags |= NMM_BATCH_INVARIANT;
        if (is_stack) t.flags &= ~operand_flags();
        if (is_stack && !t.experts) t.experts = experts[t.seed / 5 % COUNT_OF(experts)];
        TRY(allowed_configs(c, &t, list));
        if (list->count) add(c, t, least_used(c, list, t.seed));
    }
    return NMM_OK;
}

/* So has a gate. The first trial has an activation alone. */
static nmm_status cover_gates(cover *c, const char *scheme, config_list *list) {
    static const uint32_t activations[] = {NMM_SILU,  NMM_RELU,      NMM_GELU,
                                           NMM_RELU2, NMM_GELU_TANH, 0};
    nmm_format format;
    TRY(parse_rounding_k(scheme, 1, 1, &format));
    for (int i = 0; i < GATE_CONFIGS_PER_SCHEME && !(c->options->flags & GATE_FLAGS); i++) {
        trial t = vary(c, scheme, family_of(format.family), MAX_CONFIGS + c->trials->count);
        generator g = {t.seed};
        t.flags |= activations[random_below(&g, COUNT_OF(activations) - !i)] | (i ? NMM_GATED : 0);
        if (random_below(&g, 5) == 0) t.flags |= NMM_BATCH_INVARIANT;
        if (random_below(&g, 2) && !t.experts && !(t.flags & operand_flags())) t.experts = 5;
        TRY(allowed_configs(c, &t, list));
        if (list->count) add(c, t, least_used(c, list, t.seed));
    }
    return NMM_OK;
}

/* Two of three trials take int8, and some bring X as codes. */
static nmm_status cover_quantize_x(cover *c, const char *scheme, config_list *list) {
    nmm_format format;
    TRY(parse_rounding_k(scheme, 1, 1, &format));
    if (c->options->flags & QUANTIZE_X_FLAGS) return NMM_OK;
    for (int i = 0; i < QUANTIZE_X_CONFIGS_PER_SCHEME; i++) {
        trial t = vary(c, scheme, family_of(format.family), MAX_CONFIGS + c->trials->count);
        generator g = {t.seed};
        t.flags |= i % 3 ? NMM_QUANTIZE_X_INT8 : NMM_QUANTIZE_X_FP8;
        if (!is_floating(t.x_dtype) || random_below(&g, 5) == 0)
            t.x_dtype = x_codes_under(&format, t.flags);
        if (i % 3 == 0 && random_below(&g, 2)) t.flags |= NMM_FAST_ACCUMULATION;
        if (random_below(&g, 5) == 0) t.flags |= NMM_BATCH_INVARIANT;
        if (random_below(&g, 5) == 0 && !(t.flags & GATE_FLAGS)) t.flags |= NMM_SILU | NMM_GATED;
        if (random_below(&g, 4) == 0 && !t.experts && !(t.flags & operand_flags())) t.experts = 5;
        TRY(allowed_configs(c, &t, list));
        if (list->count) add(c, t, least_used(c, list, t.seed));
    }
    return NMM_OK;
}

nmm_status plan_cover(nmm_context *device, const cover_options *options, trial_list *trials) {
    const char *const *schemes = options->schemes ? options->schemes : default_schemes;
    int count = options->schemes ? options->scheme_count : COUNT_OF(default_schemes);
    size_t most = (size_t)count * (MAX_CONFIGS * MAX_X_DTYPES + INVARIANT_CONFIGS_PER_SCHEME +
                                   STACK_CONFIGS_PER_SCHEME + GATE_CONFIGS_PER_SCHEME +
                                   QUANTIZE_X_CONFIGS_PER_SCHEME + 1);
    *trials = (trial_list){.items = temporary(most, sizeof(trial))};
    cover *c = temporary(1, sizeof *c);
    c->device = device;
    c->options = options;
    c->trials = trials;
    config_list *list = temporary(1, sizeof *list);
    bool sampled = is_gpu(device) && !options->all && !options->schemes;
    for (int i = 0; i < count; i++)
        TRY(cover_scheme(c, schemes[i], sampled && !options->config ? SOME_CONFIGS : EACH_CONFIG,
                         list));
    for (int i = 0; i < count && sampled; i++)
        TRY(cover_scheme(c, schemes[i], UNUSED_CONFIGS, list));
    for (int i = 0; i < count; i++) TRY(cover_other_lists(c, schemes[i], list));
    for (int i = 0; i < count; i++) TRY(cover_gates(c, schemes[i], list));
    for (int i = 0; i < count; i++) TRY(cover_quantize_x(c, schemes[i], list));
    bool weights = options->config ? !strcmp(options->config, WEIGHT_TRIALS) : !options->experts;
    if (!weights && !trials->count)
        return REFUSE("no config of these schemes matches \"%s\" on this device", options->config);
    for (int i = 0; i < count && weights; i++)
        trials->items[trials->count++] = (trial){.scheme = schemes[i],
                                                 .scale_dtype = scale_dtype(schemes[i], i),
                                                 .seed = hash_text(schemes[i])};

    if (!options->shards) return NMM_OK;
    int kept = 0;
    for (int64_t i = options->shard; i < trials->count; i += options->shards)
        trials->items[kept++] = trials->items[i];
    trials->count = kept;
    return NMM_OK;
}
