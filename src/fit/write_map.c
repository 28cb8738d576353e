/* Two plots with a dot for each shape, over M and N: the config chosen, and the time lost. */
#include "fit/writers.h"

#define PLOT 400 /* pixels a side */
#define LEFT 60
#define TOP 110
#define GAP 70
#define LEGEND_TOP (TOP + PLOT + 60)
#define LEGEND_ROW 17

typedef struct axis {
    double low, high; /* logarithms */
} axis;

typedef struct map {
    FILE *to;
    const fitting *fitting;
    axis m, n;
    int colours[MAX_CONFIGS],
        colour_count; /* an entry's place in the legend, from 1; 0 if unused */
} map;

static const struct {
    double under;
    const char *colour, *label;
} grades[] = {{1.02, "#d5dde5", "under 2%"},
              {1.05, "#f6d365", "2 to 5%"},
              {1.10, "#f59b42", "5 to 10%"},
              {1.25, "#d7402b", "10 to 25%"},
              {INFINITY, "#50104f", "over 25%"}};

static void widen(axis *a, int64_t value) {
    a->low = fmin(a->low, log2((double)value) - 0.5);
    a->high = fmax(a->high, log2((double)value) + 0.5);
}

static double along(axis a, double logarithm) {
    return PLOT * (logarithm - a.low) / (a.high - a.low);
}

/* Steps of the golden angle keep neighbours in the legend apart. */
static void write_colour(const map *p, int entry) {
    int place = p->colours[entry];
    fprintf(p->to, "hsl(%d,70%%,%d%%)", place * 137 % 360, 32 + place % 3 * 16);
}

static void write_frame(const map *p, int left, const char *title) {
    fprintf(p->to, "<g transform='translate(%d,%d)'>\n<text y='-10' font-weight='bold'>%s</text>\n",
            left, TOP, title);
    fprintf(p->to, "<rect width='%d' height='%d' fill='none' stroke='#888'/>\n", PLOT, PLOT);
    for (int power = 0; power <= 30; power += 2) {
        double x = along(p->m, power), y = PLOT - along(p->n, power);
        if (x >= 0 && x <= PLOT)
            fprintf(p->to, "<text x='%.0f' y='%d' text-anchor='middle'>%d</text>\n", x, PLOT + 15,
                    1 << power);
        if (y >= 0 && y <= PLOT)
            fprintf(p->to, "<text x='-5' y='%.0f' text-anchor='end'>%d</text>\n", y + 4,
                    1 << power);
    }
    fprintf(p->to, "<text x='%d' y='%d'>M</text><text x='-20' y='0'>N</text>\n", PLOT / 2,
            PLOT + 32);
}

/* K shifts a dot sideways a little, so that shapes of one M and N do not hide one another. */
static void write_dot(const map *p, const sample *s, const option *o, bool by_regret) {
    double ratio = o->microseconds / s->best;
    fprintf(p->to, "<circle cx='%.0f' cy='%.0f' r='3.5' fill='",
            along(p->m, log2(s->extent.m)) + log2((double)s->size.k / 2048),
            PLOT - along(p->n, log2(s->extent.n)));
    int grade = 0;
    while (ratio >= grades[grade].under) grade++;
    if (by_regret) fputs(grades[grade].colour, p->to);
    else write_colour(p, o->entry);
    fprintf(p->to, "'><title>" SHAPE_FORMAT " %s +%.1f%%</title></circle>\n", SHAPE_PARTS(s->size),
            p->fitting->data->configs[o->entry].name, 100 * (ratio - 1));
}

static void write_plot(const map *p, int left, bool by_regret) {
    const fitting *f = p->fitting;
    write_frame(p, left, by_regret ? "Time lost (held out, where a shape was)" : "Config chosen");
    for (int i = 0; i < f->data->sample_count; i++) {
        const verdict *v = &f->verdicts[i];
        const option *o = by_regret && v->blind_pick ? v->blind_pick : v->pick;
        if (o) write_dot(p, &f->data->samples[i], o, by_regret);
    }
    fputs("</g>\n", p->to);
}

static void write_legends(const map *p) {
    const dataset *d = p->fitting->data;
    for (int i = 0; i < d->config_count; i++) {
        if (!p->colours[i]) continue;
        int place = p->colours[i] - 1, x = LEFT - 30 + place % 2 * 240,
            y = LEGEND_TOP + place / 2 * LEGEND_ROW;
        fprintf(p->to, "<circle cx='%d' cy='%d' r='5' fill='", x, y - 4);
        write_colour(p, i);
        fprintf(p->to, "'/><text x='%d' y='%d'>%s</text>\n", x + 10, y, d->configs[i].name);
    }
    for (int i = 0; i < COUNT_OF(grades); i++) {
        int x = LEFT + PLOT + GAP, y = LEGEND_TOP + i * LEGEND_ROW;
        fprintf(p->to, "<circle cx='%d' cy='%d' r='5' fill='%s'/><text x='%d' y='%d'>%s</text>\n",
                x, y - 4, grades[i].colour, x + 10, y, grades[i].label);
    }
}

void write_map(FILE *to, const fitting *f) {
    map p = {.to = to, .fitting = f, .m = {INFINITY, -INFINITY}, .n = {INFINITY, -INFINITY}};
    for (int i = 0; i < f->data->sample_count; i++) {
        widen(&p.m, (int64_t)f->data->samples[i].extent.m);
        widen(&p.n, (int64_t)f->data->samples[i].extent.n);
        if (f->verdicts[i].pick) p.colours[f->verdicts[i].pick->entry] = 1;
    }
    for (int i = 0; i < f->data->config_count; i++)
        if (p.colours[i]) p.colours[i] = ++p.colour_count;
    int rows = (int)larger((p.colour_count + 1) / 2, COUNT_OF(grades));
    fprintf(
        to,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' "
        "font-size='12'>\n<rect width='100%%' height='100%%' fill='white'/>\n"
        "<text x='%d' y='24' font-size='15' font-weight='bold'>%s on %s</text>\n",
        2 * PLOT + LEFT + GAP + 20, LEGEND_TOP + rows * LEGEND_ROW, LEFT, f->tree.schemes[0],
        f->tree.arch);
    for (int blind = 0; blind < 2; blind++) {
        fprintf(to, "<text x='%d' y='%d'>", LEFT, 48 + blind * LEGEND_ROW);
        write_regret(to, "", f, blind);
        fputs("</text>\n", to);
    }
    write_plot(&p, LEFT, false);
    write_plot(&p, LEFT + PLOT + GAP, true);
    write_legends(&p);
    fputs("</svg>\n", to);
}
