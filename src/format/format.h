/* The table of scheme families, and the layout that a format implies. */
#ifndef NMM_FORMAT_FORMAT_H
#define NMM_FORMAT_FORMAT_H

#include "base/arguments.h"
#include "portable/layout.h"

#define MAX_DIMENSION ((int64_t)1 << 24) /* of N and K */
#define MAX_INTEGER_SUM_K 131071         /* a longer int32 sum could wrap */
#define MAX_HADAMARD 32768
#define MAX_TABLE_FLOATS 512

typedef struct family {
    const char *name;
    int bits;
    int values;         /* VALUES_* */
    const float *table; /* NULL where the caller brings the table, or there is none */
    /* W's scales: one a row, unless the scheme's name has -gN, or this has a block or a group. */
    bool takes_groups, takes_zeros, takes_sparsity;
    bool also_scales_rows;  /* in fp32 */
    bool has_offsets;       /* real-valued, in place of zeros */
    int w_block;            /* the side of the square under one scale */
    int group, byte_scales; /* that a standard fixes: the columns under a scale, and its DTYPE_*;
                             * int8 ones have super-scales */
    /* X's scales. */
    nmm_dtype x_codes; /* none where X stays floating point, and so has no scales */
    int x_group;       /* columns under one scale: X_SCALE_COLS, or 0 for the whole row */
} family;

/* NULL if `id` names no family. Ids run from 1 with no gap. */
const family *family_of(nmm_family id);

/* Reads a scheme's name alone: the format gets a shape that suits every scheme. */
nmm_status parse_scheme(const char *scheme, nmm_format *format);
/* Checks a format, and works out its layout. */
nmm_status format_layout(const nmm_format *format, layout *l);
/* The same, for a call that takes no stack. */
nmm_status lone_layout(const char *name, const nmm_format *format, layout *l);
/* For formats that passed that check: */
void format_name(const nmm_format *format, char name[NMM_NAME_BYTES]);
bool formats_equal(const nmm_format *a, const nmm_format *b);
nmm_plain plain_shapes(const nmm_format *format, const layout *l);
int64_t x_scale_cols(const layout *l);
/* Why it cannot take `flag`, which is one of NMM_QUANTIZE_X_*; NULL if it can. */
const char *against_quantize_x(const nmm_format *format, const layout *l, uint32_t flag);

#endif
