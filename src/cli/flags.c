#include <stdlib.h>
#include <strings.h>

#include "cli/command.h"
#include "format/format.h"
#include "tune/tree.h"

typedef struct flag {
    flag_set id;
    const char *name, *value, *help; /* no `value` for a switch */
} flag;

static const flag flags[] = {
    {FLAG_SCHEME, "--scheme", "NAME",
     "such as w4a8 or nf4-g64; repeat it, or join names by commas"},
    {FLAG_SHAPE, "--shape", "MxNxK", "Y[M,N] = X[M,K] * W[N,K]^T; may be repeated"},
    {FLAG_SHAPES, "--shapes", "LIST",
     "llm, diffusion, moe, or a file with M, N and K on each line"},
    {FLAG_EXPERTS, "--experts", "COUNT", "W is a stack of that many, which share the M rows"},
    {FLAG_SAMPLE, "--sample", "COUNT", "that many generated shapes, spread over M, N and K"},
    {FLAG_SEED, "--seed", "NUMBER", "another sample"},
    {FLAG_DEVICE, "--device", "NAME", "cpu, cuda or cuda:N (default: a GPU if one is usable)"},
    {FLAG_ARCH, "--arch", "NAME", "force the code of another device, such as sm_80 or avx2"},
    {FLAG_DTYPE, "--dtype", "NAME", "of floating-point X and of Y: bf16, fp16 or fp32"},
    {FLAG_CONFIG, "--config", "NAME", "see above"},
    {FLAG_BEST_OF, "--best-of", "FILE", "at each shape, the config that won in a sweep's file"},
    {FLAG_TREES, "--trees", "PATHS", "more decision trees: files or folders, joined by colons"},
    {FLAG_HOLD_OUT, "--hold-out", "LIST", "shapes whose N and K the fit must not see; as --shapes"},
    {FLAG_SHARE, "--share", NULL, "one tree for all the schemes"},
    {FLAG_TOLERANCE, "--tolerance", "PERCENT", "of time that pruning may lose (default: 0.25)"},
    {FLAG_KEEP, "--keep", "COUNT", "the most configs to keep (default: 40)"},
    {FLAG_LEAVES, "--leaves", "COUNT", "the most to grow (default: 4)"},
    {FLAG_OUT, "--out", "FOLDER", "where the results go"},
    {FLAG_ALL, "--all", NULL, "every config of every scheme, with every dtype of X"},
    {FLAG_SHARD, "--shard", "I/N", "only part I of N, counting from 1"},
    {FLAG_NO_MARGINS, "--no-margins", NULL, "allocate each GPU operand exactly, for a sanitizer"},
    {FLAG_NO_BASELINE, "--no-baseline", NULL, "do not time a dense product"},
    {FLAG_EXHAUSTIVE, "--exhaustive", NULL, "time every config that suits a shape"},
    {FLAG_SECONDS, "--seconds", "SECONDS", "the time limit; see above"},
    {FLAG_TIMEOUT, "--timeout", "SECONDS", "when a kernel counts as hung (GPU: 10; CPU: 0, never)"},
    {FLAG_CSV, "--csv", "FILE", "also write the results to a file"},
    {FLAG_HELP, "--help", NULL, "show this text"},
};

static bool takes(const command *c, const flag *f) { return (c->flags | FLAG_HELP) & f->id; }

static const feature *taken_feature(const command *c, int index) {
    return c->flags & FLAG_FEATURES ? feature_at(index) : NULL;
}

void append_given_options(text *t, const settings *s) {
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++)
        if (s->given & f->id) append(t, " %s", f->name);
    for (int i = 0; feature_at(i); i++)
        if (operation_has(s->operation, feature_at(i)->flag))
            append(t, " %s", feature_at(i)->option);
}

static void print_option(const char *name, const char *value, const char *help) {
    printf("  %s %-*s%s\n", name, 21 - (int)strlen(name), value ? value : "", help);
}

void print_help(const command *c) {
    printf("usage: nibblemm %s %s%s[options]\n\n%s\noptions:\n", c->name, c->words ? c->words : "",
           c->words ? " " : "", c->description);
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++) {
        for (int i = 0; f->id == FLAG_HELP && taken_feature(c, i); i++)
            print_option(feature_at(i)->option, NULL, feature_at(i)->help);
        if (takes(c, f)) print_option(f->name, f->value, f->help);
    }
}

static nmm_status add_schemes(settings *s, char *names) {
    int named = 0;
    for (const char *name; (name = strsep(&names, ", "));) {
        if (!*name) continue;
        nmm_format format;
        TRY(parse_scheme(name, &format));
        char *canonical = temporary(NMM_NAME_BYTES, 1);
        format_name(&format, canonical);
        named++;
        int at = 0;
        while (at < s->scheme_count && strcmp(s->schemes[at], canonical) != 0) at++;
        if (at == MAX_SCHEMES) return REFUSE("--scheme: at most %d fit in one run", MAX_SCHEMES);
        if (at == s->scheme_count) s->schemes[s->scheme_count++] = canonical;
    }
    return named ? NMM_OK : REFUSE("--scheme needs a name, such as w4a8");
}

static nmm_status read_dtype(const char *name, nmm_dtype *dtype) {
    static const char *const spellings[][3] = {
        {"fp32", "f32", "float32"}, {"fp16", "f16", "float16"}, {"bf16", "bf16", "bfloat16"}};
    for (int i = 0; i < 9; i++) {
        if (strcasecmp(name, spellings[i / 3][i % 3]) != 0) continue;
        *dtype = (nmm_dtype)(NMM_F32 + i / 3);
        return NMM_OK;
    }
    return REFUSE("--dtype is \"%s\"; it must be bf16, fp16 or fp32", name);
}

static nmm_status read_shard(const char *text, settings *s) {
    char *end;
    long part = strtol(text, &end, 10), parts = *end == '/' ? strtol(end + 1, &end, 10) : 0;
    if (*end || part < 1 || part > parts || parts > INT32_MAX)
        return REFUSE("--shard is \"%s\"; it must be I/N, with I from 1 to N", text);
    s->shard = (int)part - 1;
    s->shards = (int)parts;
    return NMM_OK;
}

static nmm_status read_amount(const flag *f, const char *text, double *amount) {
    char *end;
    *amount = strtod(text, &end);
    if (!*end && *amount >= 0) return NMM_OK;
    return REFUSE("%s is \"%s\"; it must be a number of %s", f->name, text,
                  f->id == FLAG_TOLERANCE ? "percent" : "seconds, or 0 for none");
}

static nmm_status read_whole(const flag *f, const char *text, int least, int most, int *number) {
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < least || value > most)
        return REFUSE("%s is \"%s\"; it must be from %d to %d", f->name, text, least, most);
    *number = (int)value;
    return NMM_OK;
}

static nmm_status take_value(const flag *f, char *value, settings *s) {
    switch (f->id) {
    case FLAG_SCHEME: return add_schemes(s, value);
    case FLAG_SHAPE: return parse_shapes("--shape", value, &s->shapes);
    case FLAG_HOLD_OUT:
    case FLAG_SHAPES: return load_shapes(value, &s->shapes);
    case FLAG_DTYPE: return read_dtype(value, &s->dtype);
    case FLAG_SHARD: return read_shard(value, s);
    case FLAG_TIMEOUT: return read_amount(f, value, &s->timeout);
    case FLAG_SECONDS: return read_amount(f, value, &s->seconds);
    case FLAG_SAMPLE: return read_whole(f, value, 1, MAX_SAMPLE, &s->sample);
    case FLAG_EXPERTS: return read_whole(f, value, 1, MAX_EXPERTS, &s->experts);
    case FLAG_SEED: return read_whole(f, value, 0, INT32_MAX, &s->seed);
    case FLAG_TOLERANCE: return read_amount(f, value, &s->tolerance);
    case FLAG_KEEP: return read_whole(f, value, 1, MAX_CONFIGS, &s->most_configs);
    case FLAG_LEAVES: return read_whole(f, value, 1, MAX_LEAVES, &s->most_leaves);
    case FLAG_OUT: s->out = value; break;
    case FLAG_TREES: s->trees = value; break;
    case FLAG_BEST_OF: s->best_of = value; break;
    case FLAG_DEVICE: s->device = value; break;
    case FLAG_ARCH: s->arch = value; break;
    case FLAG_CONFIG: s->config = value; break;
    default: s->csv = value;
    }
    return NMM_OK;
}

/* A feature goes into the settings at once, and stands as a plain switch. */
static const flag *find_flag(const command *c, const char *name, settings *s) {
    static const flag feature_switch = {.id = FLAG_FEATURES};
    for (int i = 0; taken_feature(c, i); i++) {
        if (strcmp(feature_at(i)->option, name) != 0) continue;
        s->operation.flags |= feature_at(i)->flag;
        return &feature_switch;
    }
    if (!strcmp(name, "-h")) name = "--help";
    for (const flag *f = flags; f < flags + COUNT_OF(flags); f++)
        if (takes(c, f) && !strcmp(f->name, name)) return f;
    return NULL;
}

nmm_status parse_flags(const command *c, int count, char **arguments, settings *s) {
    s->words = (char **)temporary((size_t)count, sizeof(char *));
    for (int i = 0; i < count && !(s->given & FLAG_HELP); i++) {
        if (c->words && arguments[i][0] != '-') {
            s->words[s->word_count++] = arguments[i];
            continue;
        }
        char *value = arguments[i];
        const char *name = strsep(&value, "=");
        const flag *f = find_flag(c, name, s);
        if (!f)
            return REFUSE("%s has no option \"%s\"; see nibblemm %s --help", c->name, name,
                          c->name);
        s->given |= f->id;
        if (!f->value && value) return REFUSE("%s takes no value", name);
        if (!f->value) continue;
        if (!value && i + 1 < count && strncmp(arguments[i + 1], "--", 2) != 0)
            value = arguments[++i];
        if (!value || !*value) return REFUSE("%s needs a value: %s %s", name, name, f->value);
        TRY(take_value(f, value, s));
    }
    return NMM_OK;
}
