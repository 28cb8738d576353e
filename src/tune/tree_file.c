/* Reading a tree's text. */
#include "base/error.h"
#include "base/files.h"
#include "format/format.h"
#include "tune/tree.h"

#define SPACES " \t"
#define LEAST_REACH 0.1
#define LARGEST_NUMBER 1e30

typedef struct parser {
    const char *at, *end;
    int line;
    char text[MAX_TREE_LINE];
    const char *keyword; /* of the current line; "" at the end of the file */
    char *rest;
    int term_count, terms[TERMS]; /* in the order of the file's weights */
    tree *tree;
} parser;

static const char *next_word(parser *p) {
    char *word = p->rest + strspn(p->rest, SPACES);
    p->rest = word + strcspn(word, SPACES);
    if (*p->rest) *p->rest++ = 0;
    return word;
}

static nmm_status next_line(parser *p) {
    const char *extra = next_word(p);
    if (*extra) return REFUSE("\"%.32s\" follows the line's last value", extra);
    for (p->keyword = ""; !*p->keyword && p->at < p->end;) {
        const char *line = p->at;
        size_t length = take_line(&p->at, p->end);
        p->line++;
        if (length >= MAX_TREE_LINE) return REFUSE("it is over %d bytes long", MAX_TREE_LINE - 1);
        memcpy(p->text, line, length);
        p->text[length] = 0;
        p->text[strcspn(p->text, "#")] = 0;
        p->rest = p->text;
        p->keyword = next_word(p);
    }
    return NMM_OK;
}

static bool is_at(const parser *p, const char *keyword) { return !strcmp(p->keyword, keyword); }

static nmm_status expect(const parser *p, const char *keyword) {
    if (is_at(p, keyword)) return NMM_OK;
    if (!*p->keyword) return REFUSE("the file ends where \"%s\" must follow", keyword);
    return REFUSE("\"%.32s\" stands where \"%s\" must", p->keyword, keyword);
}

static bool has_more_words(const parser *p) { return p->rest[strspn(p->rest, SPACES)]; }

static nmm_status read_one_of(parser *p, const char *const *names, int count, const char *kind,
                              int *index) {
    const char *name = next_word(p);
    for (*index = 0; *index < count; ++*index)
        if (!strcmp(names[*index], name)) return NMM_OK;
    return REFUSE("\"%.32s\" is no %s", name, kind);
}

static nmm_status read_number(parser *p, double least, double most, double *number) {
    const char *word = next_word(p);
    if (parse_number(word, number) && *number >= least && *number <= most) return NMM_OK;
    return REFUSE("\"%.32s\" must be a number from %g to %g", word, least, most);
}

static nmm_status read_whole(parser *p, int least, int most, int *whole) {
    double number;
    TRY(read_number(p, least, most, &number));
    *whole = (int)number;
    return *whole == number ? NMM_OK : REFUSE("%g must be a whole number", number);
}

static nmm_status read_name(parser *p, char name[NMM_NAME_BYTES]) {
    const char *word = next_word(p);
    if (!*word || strlen(word) >= NMM_NAME_BYTES || !is_plain_name(word))
        return REFUSE("\"%.32s\" must be a name of up to %d letters, digits, and any of _ . -",
                      word, NMM_NAME_BYTES - 1);
    memcpy(name, word, strlen(word) + 1);
    return NMM_OK;
}

static nmm_status read_model(parser *p) {
    tree *t = p->tree;
    size_t length = 0;
    for (const char *word; *(word = next_word(p)); length += strlen(word)) {
        if (length + (length > 0) + strlen(word) >= sizeof t->model)
            return REFUSE("the name is too long");
        if (length) t->model[length++] = ' ';
        memcpy(t->model + length, word, strlen(word) + 1);
    }
    return NMM_OK;
}

static nmm_status read_schemes(parser *p) {
    tree *t = p->tree;
    do {
        if (t->scheme_count == MAX_TREE_SCHEMES)
            return REFUSE("a tree serves at most %d schemes by name", MAX_TREE_SCHEMES);
        char *name = t->schemes[t->scheme_count++];
        nmm_format format;
        TRY(read_name(p, name));
        TRY(parse_scheme(name, &format));
    } while (has_more_words(p));
    return NMM_OK;
}

/* A term that the file lacks weighs nothing, so a tree outlives the arrival of new ones. */
static nmm_status read_terms(parser *p) {
    do {
        int term;
        TRY(read_one_of(p, term_names, TERMS, "term", &term));
        for (int i = 0; i < p->term_count; i++)
            if (p->terms[i] == term) return REFUSE("\"%s\" stands twice", term_names[term]);
        p->terms[p->term_count++] = term;
    } while (has_more_words(p));
    return NMM_OK;
}

static nmm_status start_line(parser *p, const char *keyword) {
    TRY(next_line(p));
    return expect(p, keyword);
}

static nmm_status read_heading(parser *p) {
    tree *t = p->tree;
    int version, flags;
    TRY(start_line(p, "nibblemm-tree"));
    TRY(read_whole(p, 0, INT32_MAX, &version));
    if (version != TREE_VERSION)
        return REFUSE("the tree is of version %d; this library reads %d", version, TREE_VERSION);
    TRY(start_line(p, "device"));
    TRY(read_model(p));
    TRY(start_line(p, "arch"));
    TRY(read_name(p, t->arch));
    TRY(start_line(p, "processors"));
    TRY(read_whole(p, 1, MAX_DIMENSION, &t->processors));
    TRY(start_line(p, "flags"));
    TRY(read_whole(p, 0, (int)feature_flags(), &flags));
    t->flags = (uint32_t)flags;
    t->of_stacks = has_more_words(p);
    int kind;
    if (t->of_stacks)
        TRY(read_one_of(p, (const char *const[]){"stacks"}, 1, "kind of tree", &kind));
    TRY(start_line(p, "schemes"));
    TRY(read_schemes(p));
    TRY(start_line(p, "terms"));
    TRY(read_terms(p));
    return next_line(p);
}

static nmm_status read_weights(parser *p, cost *c) {
    for (int i = 0; i < p->term_count; i++) {
        double weight;
        TRY(read_number(p, 0, LARGEST_NUMBER, &weight));
        c->weights[p->terms[i]] = (float)weight;
    }
    return next_line(p);
}

static nmm_status read_entries(parser *p) {
    tree *t = p->tree;
    while (is_at(p, "kept") || is_at(p, "spare")) {
        if (t->entry_count == MAX_CONFIGS)
            return REFUSE("a tree knows at most %d configs", MAX_CONFIGS);
        tree_entry *e = &t->entries[t->entry_count];
        *e = (tree_entry){.kept = is_at(p, "kept"), .cost.entry = t->entry_count++};
        TRY(read_name(p, e->name));
        TRY(read_whole(p, 1, MAX_RESIDENTS, &e->occupancy.residents));
        TRY(read_number(p, LEAST_REACH, 1, &e->occupancy.reach));
        TRY(read_weights(p, &e->cost));
    }
    return t->entry_count ? NMM_OK : REFUSE("a config must follow, as \"kept\" or \"spare\"");
}

/* It has no picks where no kept config was measured. */
static nmm_status read_leaf(parser *p, tree_node *leaf) {
    const tree *t = p->tree;
    leaf->feature = LEAF;
    while (is_at(p, "pick")) {
        if (leaf->pick_count == MAX_PICKS)
            return REFUSE("a leaf holds at most %d picks", MAX_PICKS);
        cost *pick = &leaf->picks[leaf->pick_count++];
        const char *name = next_word(p);
        while (pick->entry < t->entry_count && strcmp(t->entries[pick->entry].name, name) != 0)
            pick->entry++;
        if (pick->entry == t->entry_count) return REFUSE("no line above names \"%.64s\"", name);
        TRY(read_weights(p, pick));
    }
    return NMM_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): MAX_TREE_DEPTH bounds it
static nmm_status read_node(parser *p, int depth, int *index) {
    tree *t = p->tree;
    if (t->node_count == COUNT_OF(t->nodes))
        return REFUSE("a tree has at most %d leaves", MAX_LEAVES);
    *index = t->node_count++;
    tree_node *node = &t->nodes[*index];
    if (!is_at(p, "if")) return read_leaf(p, node);
    if (depth == MAX_TREE_DEPTH) return REFUSE("a tree is at most %d deep", MAX_TREE_DEPTH);
    TRY(read_one_of(p, feature_names, FEATURES, "feature", &node->feature));
    if (strcmp(next_word(p), "<=") != 0) return REFUSE("\"<=\" must follow the feature");
    TRY(read_number(p, 0, LARGEST_NUMBER, &node->threshold));
    TRY(next_line(p));
    TRY(read_node(p, depth + 1, &node->at_most));
    TRY(expect(p, "else"));
    TRY(next_line(p));
    return read_node(p, depth + 1, &node->above);
}

static nmm_status read_tree(parser *p) {
    int root;
    TRY(read_heading(p));
    TRY(read_entries(p));
    TRY(read_node(p, 0, &root));
    TRY(expect(p, "end"));
    TRY(next_line(p));
    return *p->keyword ? REFUSE("\"%.32s\" follows the end", p->keyword) : NMM_OK;
}

nmm_status parse_tree(const char *source, const char *bytes, size_t count, tree *t) {
    memset(t, 0, sizeof *t);
    parser p = {.at = bytes + byte_order_mark(bytes, count), .end = bytes + count, .tree = t};
    p.rest = p.text;
    return read_tree(&p) == NMM_OK ? NMM_OK : fault_in_line(source, p.line ? p.line : 1);
}
