#include "fit/writers.h"

void write_regret(FILE *to, const char *prefix, const fitting *f, bool blind) {
    const char *title = blind ? "held out" : "fitted to";
    regret r = regret_of(f, blind);
    if (!r.count) fprintf(to, "%s%s: none\n", prefix, title);
    else
        fprintf(to,
                "%s%s: %d shapes, %.1f%% behind the best in geometric mean, %.1f%% at worst "
                "(" SHAPE_FORMAT "), %d over 25%%\n",
                prefix, title, r.count, 100 * (r.mean - 1), 100 * (r.worst - 1),
                SHAPE_PARTS(r.worst_at->size), r.far_behind);
}

void write_summary(FILE *to, const char *prefix, const fitting *f) {
    const tree *t = &f->tree;
    int kept = 0;
    for (int i = 0; i < t->entry_count; i++) kept += t->entries[i].kept;
    fprintf(to, "%skept %d of %d configs, which loses %.1f%%; leaves: %d\n", prefix, kept,
            t->entry_count, 100 * f->pruning_loss, (t->node_count + 1) / 2);
    int spares = 0;
    for (int i = 0; i < f->data->sample_count; i++)
        spares += f->verdicts[i].pick && !t->entries[f->verdicts[i].pick->entry].kept;
    if (spares)
        fprintf(to, "%sa spare config steps in at %d of %d shapes\n", prefix, spares,
                f->data->sample_count);
    if (f->data->faulty)
        fprintf(to, "%sleft out, as they failed at some shape: %d configs\n", prefix,
                f->data->faulty);
    write_regret(to, prefix, f, false);
    write_regret(to, prefix, f, true);
}

static void write_weights(FILE *to, const cost *c) {
    for (int i = 0; i < TERMS; i++) fprintf(to, " %.4g", c->weights[i]);
    fputc('\n', to);
}

// NOLINTNEXTLINE(misc-no-recursion): MAX_TREE_DEPTH bounds it
static void write_node(FILE *to, const tree *t, const tree_node *node, int indent) {
    for (int i = 0; i < node->pick_count; i++) {
        fprintf(to, "%*spick %s", indent, "", t->entries[node->picks[i].entry].name);
        write_weights(to, &node->picks[i]);
    }
    if (node->feature == LEAF) return;
    fprintf(to, "%*sif %s <= %.15g\n", indent, "", feature_names[node->feature], node->threshold);
    write_node(to, t, &t->nodes[node->at_most], indent + 2);
    fprintf(to, "%*selse\n", indent, "");
    write_node(to, t, &t->nodes[node->above], indent + 2);
}

static void write_entries(FILE *to, const tree *t, bool kept) {
    for (const tree_entry *e = t->entries; e < t->entries + t->entry_count; e++) {
        if (!*e->name || e->kept != kept) continue;
        fprintf(to, "%s %s %d %g", kept ? "kept" : "spare", e->name, e->occupancy.residents,
                e->occupancy.reach);
        write_weights(to, &e->cost);
    }
}

void write_tree(FILE *to, const fitting *f) {
    const tree *t = &f->tree;
    fprintf(to, "nibblemm-tree %d\ndevice %s\narch %s\nprocessors %d\nflags %u%s\nschemes",
            TREE_VERSION, t->model, t->arch, t->processors, t->flags,
            t->of_stacks ? " stacks" : "");
    for (int i = 0; i < t->scheme_count; i++) fprintf(to, " %s", t->schemes[i]);
    fputs("\nterms", to);
    for (int i = 0; i < TERMS; i++) fprintf(to, " %s", term_names[i]);
    fprintf(to, "\n\n# Written by nibblemm fit.\n");
    write_summary(to, "# ", f);
    fputc('\n', to);
    write_entries(to, t, true);
    write_entries(to, t, false);
    fputc('\n', to);
    write_node(to, t, t->nodes, 0);
    fputs("end\n", to);
}
