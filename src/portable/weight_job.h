/* Work on a weight, cut into items that are independent of one another. */
#ifndef NMM_PORTABLE_WEIGHT_JOB_H
#define NMM_PORTABLE_WEIGHT_JOB_H

#include "portable/layout.h"
#include "portable/view.h"

typedef enum weight_task {
    TASK_FIND_FAULT,        /* `dense`, of any dtype -> `fault` */
    TASK_CHOOSE_SCALES,     /* `dense` -> `scales`, `zeros`; not finite where a weight is not */
    TASK_PACK,              /* `codes` or else `dense`, with `scales`, `zeros` -> `packed` */
    TASK_UNPACK,            /* `packed` -> those of `codes`, `scales`, `zeros` that are present */
    TASK_DEQUANTIZE,        /* `packed` -> `dense` */
    TASK_ROUND_COLUMNS,     /* as nmm_round_columns, with `dense` for its targets */
    TASK_FIND_CROWDED_QUAD, /* `codes`, `zeros` -> `fault`: a third nonzero among four */
    WEIGHT_TASKS
} weight_task;

#define NO_FAULT (~(uint64_t)0)

/* The elements whose bits, under the mask, lie from `least` to `most`. Floats count as fp32. */
typedef struct bit_range {
    uint32_t mask, least, most;
} bit_range;

/* Passed by value: a loop that indexed it in the job would delay NVRTC's folding of the rest. */
typedef struct table_borders {
    float at[15];
} table_borders;

typedef struct weight_job {
    layout layout;
    uint8_t *packed;
    /* The job covers `rows` rows from `first_row`, a multiple of 128. `dense` holds those alone. */
    int64_t first_row, rows;
    view dense, codes, scales, zeros;
    view row_scales; /* a column, where there are two scales; TASK_CHOOSE_SCALES reads it */
    view super_scales, errors, feedback;
    const int32_t *columns;
    const float
        *importance;    /* of each column, at most 1, to search and prune by; NULL for all alike */
    const float *table; /* for quantizing */
    uint64_t *fault;    /* lowered to row * cols + col of each faulty element */
    float table_magnitude; /* the table's largest */
    int table_ascends;     /* each entry is clearly above the one before */
    table_borders borders; /* with table_ascends: the largest ratio that takes each code */
    bit_range faulty;      /* what TASK_FIND_FAULT looks for */
    int restored_dtype;    /* in which what is quantized must stay finite */
    int byte_codes, search;
    weight_task task;
    int team; /* lanes that share an item: 1 on the CPU, a power of two up to 32 on the GPU */
} weight_job;

/* The second factor of a row's weights; 1 where there is none. */
PORTABLE float plain_row_scale(const weight_job *job, int64_t row) {
    return has_two_scales(&job->layout) ? view_float(&job->row_scales, row, 0) : 1.0F;
}

#define FAULT_SPAN 1024 /* columns in one item of TASK_FIND_FAULT */

PORTABLE int64_t weight_job_items(const weight_job *job) {
    const layout *l = &job->layout;
    if (job->task == TASK_FIND_FAULT)
        return job->dense.rows * ceil_div(job->dense.cols, FAULT_SPAN);
    if (job->task == TASK_CHOOSE_SCALES) return ceil_div(job->rows, l->scale_rows) * l->groups;
    if (job->task == TASK_ROUND_COLUMNS) return job->rows;
    if (job->task == TASK_PACK) return round_up(job->rows, BLOCK_ROWS) * l->col_blocks;
    return job->rows * l->col_blocks * BLOCK_CHUNKS;
}

#endif
