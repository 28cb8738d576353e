#include "fit/writers.h"

#define WRITE_FACT(name, formula) "    double " #name " = " #formula ";\n"
#define WRITE_TERM(name, formula) "    cost += w." #name " * (" #formula ");\n"
#define WRITE_MEMBER(name, formula) "    float " #name ";\n"
#define QUOTE(value) #value
#define TEXT_OF(value) QUOTE(value)
#define FORMULA_TEXT(name, formula) #formula,

// clang-format off
static const char preamble[] =
    "#include <math.h>\n"
    "\n"
    "typedef struct config {\n"
    "    const char *name;\n"
    "    int id;\n"
    "    double tile_m, tile_n, tile_k, split_k, residents, reach;\n"
    "} config;\n"
    "\n"
    "/* Microseconds for each term of a cost. */\n"
    "typedef struct weights {\n" COST_TERMS(WRITE_MEMBER) "} weights;\n"
    "\n"
    "typedef struct search {\n"
    "    double m, n, k, sms, experts, spread;\n"
    "    int (*suits)(const char *name);\n"
    "    const char *best;\n"
    "    double least, handicap;\n"
    "    char offered[" TEXT_OF(MAX_CONFIGS) "];\n"
    "} search;\n"
    "\n"
    "/* Only a config's first offer counts. */\n"
    "static void offer(search *s, config c, weights w) {\n"
    "    if (s->offered[c.id]++) return;\n"
    "    double m = s->m, n = s->n, k = s->k, sms = s->sms, residents = c.residents, reach = c.reach;\n"
    "    double experts = s->experts, spread = s->spread;\n"
    "    double tile_m = c.tile_m, tile_n = c.tile_n, tile_k = c.tile_k, split_k = c.split_k;\n"
    COST_FACTS(WRITE_FACT)
    "    double cost = 0;\n"
    COST_TERMS(WRITE_TERM)
    "    cost *= s->handicap;\n"
    "    if (s->suits(c.name) && (!s->best || cost < s->least)) s->best = c.name, s->least = cost;\n"
    "}\n\n";

static const char opening[] =
    "\n/* `m` is the end of M's bucket. `suits` says whether nmm_list_configs names a config. */\n"
    "const char *choose_config(double m, double n, double k, double sms, int (*suits)(const char *)) {\n"
    "    search s = {m, n, k, sms, 0, 0, suits, 0, 0, 1, {0}};\n";

static const char opening_for_stacks[] =
    "\n/* `m` is the end of M's bucket. `suits` says whether nmm_list_configs names a config. */\n"
    "const char *choose_config(double m, double n, double k, double experts, double sms,\n"
    "                          int (*suits)(const char *)) {\n"
    "    double busy = experts * (1 - pow(1 - 1 / experts, m));\n"
    "    m /= busy, n *= round(busy);\n"
    "    search s = {m, n, k, sms, round(busy), experts > 1 ? sqrt(m) : 0, suits, 0, 0, 1, {0}};\n";
// clang-format on

static void write_identifier(FILE *to, const tree *t, int entry) {
    fprintf(to, "c%d_", entry);
    for (const char *c = t->entries[entry].name; *c; c++) fputc(strchr(".-", *c) ? '_' : *c, to);
}

static void write_offer(FILE *to, const tree *t, const cost *c, int indent) {
    fprintf(to, "%*soffer(&s, ", indent, "");
    write_identifier(to, t, c->entry);
    fprintf(to, ", (weights){.%s = %.4g", term_names[0], c->weights[0]);
    for (int i = 1; i < TERMS; i++)
        if (c->weights[i] > 0) fprintf(to, ", .%s = %.4g", term_names[i], c->weights[i]);
    fputs("});\n", to);
}

// NOLINTNEXTLINE(misc-no-recursion): MAX_TREE_DEPTH bounds it
static void write_node(FILE *to, const tree *t, const tree_node *node, int indent) {
    static const char *const formulas[] = {TREE_FEATURES(FORMULA_TEXT)};
    for (int i = 0; i < node->pick_count; i++) write_offer(to, t, &node->picks[i], indent);
    if (node->feature == LEAF) return;
    fprintf(to, "%*sif (%s <= %.15g) {\n", indent, "", formulas[node->feature], node->threshold);
    write_node(to, t, &t->nodes[node->at_most], indent + 4);
    fprintf(to, "%*s} else {\n", indent, "");
    write_node(to, t, &t->nodes[node->above], indent + 4);
    fprintf(to, "%*s}\n", indent, "");
}

static void write_offers(FILE *to, const tree *t, bool kept) {
    for (const tree_entry *e = t->entries; e < t->entries + t->entry_count; e++)
        if (*e->name && e->kept == kept) write_offer(to, t, &e->cost, 4);
}

void write_c(FILE *to, const fitting *f) {
    const tree *t = &f->tree;
    fprintf(to, "/* A tree for %s on %s, written by nibblemm fit.\n", t->schemes[0], t->arch);
    write_summary(to, " * ", f);
    fprintf(to, " */\n%s", preamble);
    for (int i = 0; i < t->entry_count; i++) {
        const config *c = &f->data->configs[i];
        if (!*t->entries[i].name) continue;
        fputs("static const config ", to);
        write_identifier(to, t, i);
        fprintf(to, " = {\"%s\", %d, %d, %d, %d, %d, %d, %g};\n", c->name, i, c->tile_m, c->tile_n,
                c->tile_k, c->split_k, t->entries[i].occupancy.residents,
                t->entries[i].occupancy.reach);
    }
    fputs(t->of_stacks ? opening_for_stacks : opening, to);
    write_node(to, t, t->nodes, 4);
    fputs("\n    /* The configs that were kept, at their costs over all shapes. */\n", to);
    write_offers(to, t, true);
    fputs("    /* Those that pruning dropped. */\n    s.handicap = " TEXT_OF(SPARE_HANDICAP) ";\n",
          to);
    write_offers(to, t, false);
    fputs("    return s.best;\n}\n", to);
}
