/* nibblemm: Y[M,N] = X[M,K] * W[N,K]^T + bias, with a low-bit W, on CPUs and NVIDIA GPUs.
 *
 * - A call that can fail returns a status, and nmm_last_error() then says why. A call that refuses
 *   its arguments has written nothing.
 * - Start every struct from zero: zero is the default of each field. Later releases take new fields
 *   from `reserved`, so a struct's size never changes. They may also add values to any enum.
 * - All data lies on the context's device. `stream` is a CUstream or cudaStream_t, NULL for the
 *   default stream; the CPU ignores it. GPU calls only queue work, unless they say that they wait.
 * - Any number of threads may share a context, a plan and a weight.
 */
#ifndef NIBBLEMM_H
#define NIBBLEMM_H

#include <stddef.h>
#include <stdint.h>

#define NMM_VERSION_MAJOR 0
#define NMM_VERSION_MINOR 2
#define NMM_VERSION_PATCH 0

/* Room for the name of a scheme or a config, with its terminator. */
#define NMM_NAME_BYTES 64
/* The alignment of a packed weight and of a workspace. */
#define NMM_ALIGNMENT 16

#if defined(__GNUC__)
#define NMM_API __attribute__((visibility("default")))
#else
#define NMM_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Statuses ---- */

typedef enum nmm_status {
    NMM_OK = 0,
    NMM_INVALID_ARGUMENT = 1, /* an operand breaks a rule */
    NMM_OUT_OF_MEMORY = 2,
    NMM_UNAVAILABLE = 3,    /* no such device, no driver, or no compiler for a missing kernel */
    NMM_COMPILE_FAILED = 4, /* NVRTC refused a kernel */
    NMM_DEVICE_FAILED = 5,  /* the driver reported a fault */
    NMM_IO_FAILED = 6,      /* a file that the caller named cannot be read or written */
    NMM_INTERRUPTED = 7     /* the context's `interrupted` asked for it; outputs are incomplete */
} nmm_status;

/* The message of this thread's last failed call; valid until its next one. */
NMM_API const char *nmm_last_error(void);
/* The running library's version, as "major.minor.patch". */
NMM_API const char *nmm_version(void);
/* Changes whenever the packed layout does. Packed bytes are valid under one value only. */
NMM_API int32_t nmm_packed_version(void);

/* ---- Arrays ---- */

typedef enum nmm_dtype {
    NMM_DTYPE_NONE = 0,
    NMM_F32 = 1,
    NMM_F16 = 2,
    NMM_BF16 = 3,
    NMM_E4M3 = 4, /* OCP fp8 with no infinities; at most 448 */
    NMM_I8 = 5,
    NMM_I4 = 6, /* two's complement, two to a byte, the even column in the low nibble */
    NMM_U8 = 7,
    NMM_I32 = 8
} nmm_dtype;

/* A matrix in the caller's memory, aligned to its element. A vector is one row or one column. An
 * optional operand is absent when `data` is NULL. Strides count elements and are not negative. An
 * output's columns are adjacent. So are those of NMM_I4, whose rows start on whole bytes. */
typedef struct nmm_array {
    void *data;
    nmm_dtype dtype;
    int64_t rows, cols;
    int64_t row_stride; /* 0: the rows follow one another */
    int64_t col_stride; /* 0: the columns are adjacent */
    int64_t reserved[2];
} nmm_array;

/* ---- Contexts ---- */

/* One device, with the kernels that were loaded for it. */
typedef struct nmm_context nmm_context;

/* Runs task(argument, i) once for each i in [0, count), on any threads, and returns when all have.
 * No task waits for another, so running them in turn is right too. */
typedef void (*nmm_parallel_for)(void *pool, int32_t count, void (*task)(void *, int32_t),
                                 void *argument);

/* Nonzero ends the call that asks. Long calls ask about 20 times a second, from any of their
 * threads. Work that is already queued on a GPU runs to its end. */
typedef int32_t (*nmm_interrupted)(void *argument);

typedef struct nmm_context_options {
    /* "cpu", "cuda" (the current GPU) or "cuda:N". NULL: a GPU if one is usable, else the CPU. */
    const char *device;
    /* Forces other code: "sm_80" on a GPU, or an instruction set such as "avx2" on a CPU. Hopper
     * also runs Blackwell's. NULL: $NIBBLEMM_CUDA_ARCH or $NIBBLEMM_CPU_ARCH, else the device's
     * best. */
    const char *arch;
    /* NULL: $NIBBLEMM_CACHE_DIR, else nibblemm in the XDG cache folder. "": no disk cache. */
    const char *cache_dir;
    int32_t never_compile;         /* a kernel that is not in the cache is NMM_UNAVAILABLE */
    int32_t threads;               /* of the CPU; 0: OpenMP's, within the cores allowed */
    nmm_parallel_for parallel_for; /* NULL: OpenMP */
    void *pool;                    /* handed to parallel_for */
    /* Decision trees from `nibblemm fit`, beside the library's own: files or folders, joined by
     * colons. NULL: $NIBBLEMM_TREES. */
    const char *trees;
    nmm_interrupted interrupted; /* NULL: calls run to their end */
    void *interrupted_argument;
    int64_t reserved[7];
} nmm_context_options;

typedef struct nmm_device_info {
    char device[NMM_NAME_BYTES]; /* "cpu" or "cuda:N" */
    char arch[NMM_NAME_BYTES];   /* the code in use, such as "sm_90a" or "avx2" */
    char model[128];
    int32_t processors;  /* SMs, or CPU threads */
    int64_t cache_bytes; /* of the last-level cache; 0 if unknown */
    int64_t reserved[8];
} nmm_device_info;

/* `options` may be NULL. A GPU context uses the CUDA context that is current, if that is on its
 * device, and else the device's primary one. No call changes which CUDA context is current. */
NMM_API nmm_status nmm_context_create(const nmm_context_options *options, nmm_context **context);
/* Unloads the kernels: destroy the context's plans, and graphs that captured it, first. */
NMM_API void nmm_context_destroy(nmm_context *context);
NMM_API nmm_status nmm_context_describe(nmm_context *context, nmm_device_info *info);
/* As the option `threads`. It changes no result and no workspace size. */
NMM_API nmm_status nmm_context_set_threads(nmm_context *context, int32_t threads);

/* Device memory, for programs that have no allocator for it. Any other's memory serves as well. */
NMM_API nmm_status nmm_allocate(nmm_context *context, size_t bytes, void **data);
NMM_API nmm_status nmm_free(nmm_context *context, void *data);
/* Copies within or between the host and the device, and waits for the stream. */
NMM_API nmm_status nmm_copy(nmm_context *context, void *to, const void *from, size_t bytes,
                            void *stream);
NMM_API nmm_status nmm_synchronize(nmm_context *context, void *stream);

/* ---- Formats: W[n,k] = (value(code[n,k]) - zero[n,g]) * scale[n,g], with g = k / group ---- */

/* A scheme's name without its suffixes. */
typedef enum nmm_family {
    NMM_FAMILY_NONE = 0,
    NMM_W4A4 = 1,
    NMM_W4A8 = 2,
    NMM_W8A8 = 3,
    NMM_FP8 = 4,
    NMM_FP8_B128 = 5,
    NMM_FP8A16 = 6,
    NMM_W2A16 = 7,
    NMM_W3A16 = 8,
    NMM_W4A16 = 9,
    NMM_W8A16 = 10,
    NMM_NF2 = 11,
    NMM_NF3 = 12,
    NMM_NF4 = 13,
    NMM_LUT2 = 14,
    NMM_LUT3 = 15,
    NMM_LUT4 = 16,
    NMM_LUT2X2 = 17,
    NMM_LUT3X2 = 18,
    NMM_LUT4X2 = 19,
    NMM_MXFP4 = 20, /* e2m1 codes, with an e8m0 scale for each 32 */
    NMM_NVFP4 = 21, /* e2m1 codes, with an e4m3 scale for each 16, times an fp32 one for the row */
    /* GGUF's types, which only nmm_pack makes. But for q6_k, `zeros` holds real-valued offsets, in
     * the dtype of the scales: W = code * scale - offset. */
    NMM_Q4_1 = 22,
    NMM_Q5_1 = 23,
    NMM_Q4_K = 24, /* scales and offsets are signed bytes, each kind times its own super_scales */
    NMM_Q5_K = 25,
    NMM_Q6_K = 26
} nmm_family;

/* All that fixes a weight's bytes, except its values. */
typedef struct nmm_format {
    int64_t n, k;
    nmm_family family;
    nmm_dtype scale_dtype; /* NMM_F32, NMM_F16 or NMM_BF16; NMM_U8 where scales are bytes */
    int32_t group;         /* -gN: 32, 64, 128 or 256; 0 without it */
    int32_t has_zeros;     /* -zp */
    int32_t hadamard;      /* -hN: a power of two that divides K; 0 without it */
    int32_t has_perm;      /* activations are gathered: x'[j] = x[perm[j]] */
    int32_t has_x_scale;   /* activations are quantized with one stored scale */
    /* Makes it a stack of that many weights [N, K], up to 1024, whose packed bytes follow one
     * another. Only products take a stack: for other calls, name one expert's share of the bytes.
     */
    int32_t experts;
    int32_t has_smoothing; /* x'[j] = x[j] * smoothing[j], where X is quantized; not with a perm */
    int32_t is_sparse;     /* -s24: at most two of each four values along K are not zero */
    int32_t reserved[10];
} nmm_format;

/* A weight as callers and files hold it. Members that the format does not use are absent. */
typedef struct nmm_plain {
    nmm_array codes;    /* U8 [N, ceil(K * bits / 8)]: each row a little-endian bit stream */
    nmm_array scales;   /* [N, groups]; for fp8-b128, [ceil(N / 128), groups] */
    nmm_array zeros;    /* U8 [N, groups] */
    nmm_array table;    /* F32 [2^bits], or [4^bits, 2] for pairs; the lut families only */
    nmm_array perm;     /* I32 [K] */
    nmm_array x_scale;  /* F32 [1] */
    int32_t byte_codes; /* `codes` is U8 [N, K] instead, one code to a byte */
    /* nmm_pack trusts the values, so it does not wait and a CUDA graph can capture it. A value that
     * it would have refused gives wrong products. Not with a permutation or smoothing. */
    int32_t unchecked;
    nmm_array row_scales; /* F32 [N, 1]; nvfp4 only */
    nmm_array smoothing;  /* F32 [K], each from 2^-16 to 1 */
    /* F16 [N, ceil(K / 128)] in q6_k. In q4_k and q5_k, twice as many: by turns, one for the
     * scales and one for the offsets. */
    nmm_array super_scales;
    int64_t reserved[7];
} nmm_plain;

typedef struct nmm_format_info {
    char scheme[NMM_NAME_BYTES]; /* the name, in lower case */
    int32_t bits;                /* of one code */
    nmm_dtype x_code_dtype;      /* NMM_I4, NMM_I8 or NMM_E4M3; none if X is not quantized */
    int64_t x_scale_cols;        /* activation scales in a row of X; 0 if X is not quantized */
    size_t packed_bytes;
    nmm_plain plain;    /* each member's dtype and shape, in one expert; no dtype if it is unused */
    int64_t scale_cols; /* of W under one of `scales`; 0 for a whole row */
    uint64_t quantize_x_flags; /* those of NMM_QUANTIZE_X_INT8 and _FP8 that the format takes */
    int64_t reserved[6];
} nmm_format_info;

/* Reads a name such as "w4a16-g128-zp". The scales of -gN get `dense_dtype`, and row and block
 * scales NMM_F32. Set `scale_dtype`, `has_perm` and `has_x_scale` afterwards to change the
 * defaults. */
NMM_API nmm_status nmm_format_parse(const char *scheme, int64_t n, int64_t k, nmm_dtype dense_dtype,
                                    nmm_format *format);
NMM_API nmm_status nmm_format_describe(const nmm_format *format, nmm_format_info *info);

/* ---- Weights ---- */

/* A packed weight: bytes in the caller's memory, the same on every device, so a byte copy moves it.
 * The layout may change between releases. Store the plain form, never this one. */
typedef struct nmm_weight {
    nmm_format format;
    void *data;   /* aligned to NMM_ALIGNMENT */
    size_t bytes; /* at least the format's packed_bytes */
    int64_t reserved[4];
} nmm_weight;

typedef struct nmm_quantize_options {
    nmm_array table, perm, x_scale; /* as in nmm_plain, where the format has them */
    int32_t search; /* try several scales for each group, and keep the least squared error */
    nmm_array
        importance; /* with `search` or -s24: F32 [K], the weight of each column's squared error */
    nmm_array smoothing; /* as in nmm_plain. Each column of `dense` is divided by its factor */
    int64_t reserved[15];
} nmm_quantize_options;

/* These four check the values that they read, so they wait for the stream. */

/* Fills weight->data from a floating-point [N, K] matrix. `options` may be NULL. */
NMM_API nmm_status nmm_quantize(nmm_context *context, const nmm_array *dense,
                                const nmm_quantize_options *options, const nmm_weight *weight,
                                void *stream);
/* Writes the table that suits `dense`, for a lut format. It ignores options->table. */
NMM_API nmm_status nmm_fit_table(nmm_context *context, const nmm_format *format,
                                 const nmm_array *dense, const nmm_quantize_options *options,
                                 const nmm_array *table, void *stream);
NMM_API nmm_status nmm_pack(nmm_context *context, const nmm_plain *plain, const nmm_weight *weight,
                            void *stream);
/* Joins weights along N. They must agree in all but N and their codes, scales and zeros. */
NMM_API nmm_status nmm_concat(nmm_context *context, const nmm_weight *parts, int64_t count,
                              const nmm_weight *joined, void *stream);

/* The exact inverse of nmm_pack. It writes the members of `plain` that are present. */
NMM_API nmm_status nmm_unpack(nmm_context *context, const nmm_weight *weight,
                              const nmm_plain *plain, void *stream);
/* Writes W as a floating-point [N, K] matrix, with any rotation and permutation undone. */
NMM_API nmm_status nmm_dequantize(nmm_context *context, const nmm_weight *weight,
                                  const nmm_array *dense, void *stream);

/* B columns of W, in the basis of the codes and in the order in which they are rounded. Each
 * array's columns are adjacent. Under a table of pairs, a pair's two columns follow one another,
 * and under -s24, each four. */
typedef struct nmm_rounding {
    nmm_array columns;  /* I32 [B]: which of K each is; a value out of range counts as its end */
    nmm_array feedback; /* F32 [B, B]; the part below the diagonal is not read */
    nmm_array targets;  /* F32 [N, B] */
    nmm_array errors;   /* F32 [N, B] */
    nmm_array codes;    /* U8 [N, B] */
    int64_t reserved[16];
} nmm_rounding;

/* GPTQ's loop, on the scales, zeros and table of `weight`, which it leaves as it is. For j in turn,
 * codes[n, j] is the code nearest to targets[n, j], errors[n, j] loses that code's value, and each
 * later targets[n, i] gains errors[n, j] * feedback[j, i]. Under -s24 it first picks the two of
 * each four to keep, where feedback[j, j] weighs column j's squared error. A tie keeps the weight's
 * own. */
NMM_API nmm_status nmm_round_columns(nmm_context *context, const nmm_weight *weight,
                                     const nmm_rounding *rounding, void *stream);

/* ---- Files ---- */

/* An open safetensors file, as nm.save, save_model or save_pretrained writes it. Any number of
 * threads may share it. A bad file is NMM_INVALID_ARGUMENT; an unreadable one, NMM_IO_FAILED. */
typedef struct nmm_file nmm_file;

/* A quantized weight or an ordinary tensor. It belongs to the file, as does all that it points to.
 */
typedef struct nmm_file_entry {
    const char *name;    /* in UTF-8 */
    const char *tied_to; /* the name of the entry whose data this one shares; else NULL */
    size_t bytes;        /* of the packed weight, or of the tensor */
    nmm_format format;   /* of a weight; a tensor has NMM_FAMILY_NONE */
    /* The rest describe a tensor, which is row-major. For a weight they are zero. */
    const char *dtype_tag; /* the file's own, such as "BF16" or "I64" */
    nmm_dtype dtype;       /* NMM_DTYPE_NONE if the library has no such type */
    int32_t axes;
    const int64_t *shape;
    int64_t reserved[8];
} nmm_file_entry;

/* Checks all but the values in the tensors. A path that ends in .json is an index of shards. */
NMM_API nmm_status nmm_file_open(const char *path, nmm_file **file);
/* Weights that were loaded from it stay valid. */
NMM_API void nmm_file_close(nmm_file *file);
/* Every entry, in strcmp's order of their names. */
NMM_API nmm_status nmm_file_list(const nmm_file *file, const nmm_file_entry **entries,
                                 int64_t *count);
NMM_API nmm_status nmm_file_find(const nmm_file *file, const char *name,
                                 const nmm_file_entry **entry);
/* Packs a weight or a stack into weight->data, and sets weight->format. If `data` is NULL, it also
 * allocates the memory, for the caller to nmm_free. It checks the values, and waits for the stream.
 */
NMM_API nmm_status nmm_file_load(nmm_context *context, const nmm_file *file, const char *name,
                                 nmm_weight *weight, void *stream);
/* Copies `bytes` of an ordinary tensor, from its byte `offset` on, into the host's memory. */
NMM_API nmm_status nmm_file_read(const nmm_file *file, const char *name, size_t offset,
                                 size_t bytes, void *to);

/* ---- Products ---- */

/* For nmm_plan_options.flags. */
enum {
    /* An fp8 X on Hopper: leave the sum in the tensor core, which keeps about 13 bits of it. */
    NMM_FAST_ACCUMULATION = 1,
    /* From Hopper on: start, and prefetch weights, while the stream's previous kernel still runs.
     * The results are the same, whatever that kernel writes. */
    NMM_OVERLAP = 2,
    /* A promise, which each run checks: X's columns are adjacent, and its rows start on multiples
     * of 16 bytes. A plan may then need less workspace. */
    NMM_ALIGNED_X = 4,
    /* On one device, a row of Y has the same bits whatever M is, wherever the row lies, whatever
     * its neighbours hold, and whichever config runs. Fewer configs are offered. */
    NMM_BATCH_INVARIANT = 8,
    /* Each run of the plan lists an NMM_RESIDUAL. nmm_linear sets this flag by itself. */
    NMM_WITH_RESIDUAL = 16,
    /* At most one activation. It takes X * W^T + bias in fp32, before any residual is added. */
    NMM_RELU = 32,
    NMM_RELU2 = 64, /* the square of ReLU */
    NMM_SILU = 128,
    NMM_GELU = 256,
    NMM_GELU_TANH = 512,
    /* W is a gate's rows and then as many others, and Y has N / 2 columns: the activation of the
     * first half of the sums, times the second half. */
    NMM_GATED = 1024,
    /* At most one, for a weight of up to 6 bits whose scheme keeps X in floating point or has -gN.
     * X is quantized by rows, as in w8a8 or fp8, or comes as such codes. Each weight may be rounded
     * again, to that type under one scale for its row. */
    NMM_QUANTIZE_X_INT8 = 2048,
    NMM_QUANTIZE_X_FP8 = 4096
};

/* What an operand beside X, W and Y is for. */
typedef enum nmm_role {
    NMM_ROLE_NONE = 0,
    NMM_X_SCALES = 1, /* these three have members of nmm_call too, which describe them */
    NMM_BIAS = 2,
    NMM_ROW_SCALES = 3,
    /* Floating point, in Y's shape, added last in fp32, before Y is rounded. It may be Y itself,
     * with the same dtype and strides. A plan needs NMM_WITH_RESIDUAL. */
    NMM_RESIDUAL = 4,
    /* With a stack, and only then: adjacent I32 [experts], on the device. Expert e multiplies the
     * rows before ends[e] that no earlier one has, and any rows that are left give zeros. Every
     * value is safe. The bias is then [experts, N], and there are no row_scales and no residual. */
    NMM_ENDS = 5
} nmm_role;

typedef struct nmm_operand {
    nmm_role role;
    nmm_array array;
} nmm_operand;

/* The operands of one product. Y and the workspace overlap no other operand. An X of codes is taken
 * as already gathered and rotated, as nmm_quantize_activations leaves it. */
typedef struct nmm_call {
    const nmm_weight *weight;
    nmm_array x;        /* [M, K]: floating point, or codes; w4a4 takes NMM_I8 as well as NMM_I4 */
    nmm_array x_scales; /* with codes: floating point [M, x_scale_cols] */
    nmm_array bias;     /* optional: floating point [N] */
    nmm_array y;        /* floating point [M, N], or [M, N / 2] with NMM_GATED */
    void *workspace;    /* aligned to NMM_ALIGNMENT; its contents do not matter */
    size_t workspace_bytes;
    void *stream;
    /* Optional: used in place of the weight's own scales, if it has one a row. [N] adjacent values
     * of its scale_dtype. */
    nmm_array row_scales;
    const nmm_operand *operands; /* any others, in any order; a call gives each role at most once */
    int64_t operand_count;
    int64_t reserved[26];
} nmm_call;

/* How hard to look for a config. A winner is kept in the cache, and at every effort it comes before
 * the decision tree. Measuring waits for the device, and uses memory of its own. It never happens
 * on a stream that is being captured, or where memory is short: the tree then chooses. */
typedef enum nmm_effort {
    NMM_DEFAULT_EFFORT = 0, /* $NIBBLEMM_TUNE, else NMM_ESTIMATE */
    NMM_ESTIMATE = 1,       /* time nothing */
    NMM_MEASURE = 2,        /* time the most promising configs, unless a winner is kept */
    NMM_EXHAUSTIVE = 3      /* time all that suit M, unless such a search's winner is kept */
} nmm_effort;

/* How to run a product. */
typedef struct nmm_plan_options {
    const char *config; /* a name from nmm_list_configs; NULL: the library chooses */
    uint32_t flags;
    nmm_effort effort;
    /* The limit for measuring one bucket of M, or INFINITY. A compilation that has begun runs to
     * its end. 0: $NIBBLEMM_TUNE_SECONDS, else 2.5 for NMM_MEASURE and none for NMM_EXHAUSTIVE. */
    double tuning_seconds;
    int64_t reserved[13];
} nmm_plan_options;

/* The products that a plan serves: any weight of the format, and any M in the range. */
typedef struct nmm_problem {
    nmm_format format;
    nmm_dtype x_dtype, y_dtype;
    int64_t min_m, max_m; /* a narrow range needs fewer kernels; M = 0 is always served */
    int64_t reserved[9];
} nmm_problem;

typedef struct nmm_plan nmm_plan;

typedef struct nmm_plan_info {
    char config[NMM_NAME_BYTES];
    char reason[128];       /* why that config, for people to read */
    size_t workspace_bytes; /* enough for every M of the plan */
    int64_t reserved[7];
} nmm_plan_info;

/* Chooses, compiles and loads all that the problem needs. `options` may be NULL. */
NMM_API nmm_status nmm_plan_create(nmm_context *context, const nmm_problem *problem,
                                   const nmm_plan_options *options, nmm_plan **plan);
NMM_API void nmm_plan_destroy(nmm_plan *plan);
/* What the plan does for `m` rows. */
NMM_API nmm_status nmm_plan_describe(const nmm_plan *plan, int64_t m, nmm_plan_info *info);
/* Never allocates, compiles or waits, so a CUDA graph can capture it. */
NMM_API nmm_status nmm_plan_run(const nmm_plan *plan, const nmm_call *call);

/* Runs a product through a plan that the context makes at first use and keeps. With no workspace
 * in the call, it borrows one in stream order. `options` may be NULL. */
NMM_API nmm_status nmm_linear(nmm_context *context, const nmm_call *call,
                              const nmm_plan_options *options);
/* The workspace that nmm_linear needs for this call. It depends on X's address and strides;
 * `y.data` may still be NULL. */
NMM_API nmm_status nmm_linear_workspace(nmm_context *context, const nmm_call *call,
                                        const nmm_plan_options *options, size_t *bytes);

/* Measures for problem->max_m alone, and describes the winner, which later plans and nmm_linear
 * use. The default effort is at least NMM_MEASURE here, and it is an error if nothing can be
 * measured. */
NMM_API nmm_status nmm_tune(nmm_context *context, const nmm_problem *problem,
                            const nmm_plan_options *options, void *stream, nmm_plan_info *info);

/* The configs worth trying at problem->max_m. Each is right at every M. Sets `count` to how many
 * there are, and writes the first `capacity` names. `options` may be NULL; its flags count. */
NMM_API nmm_status nmm_list_configs(nmm_context *context, const nmm_problem *problem,
                                    const nmm_plan_options *options, char (*names)[NMM_NAME_BYTES],
                                    int64_t capacity, int64_t *count);

/* What a product of problem->max_m rows should take, by the cost model of the nearest tree. It is
 * rough, and may be of another card, so use it to compare schemes. It runs nothing. */
NMM_API nmm_status nmm_estimate_time(nmm_context *context, const nmm_problem *problem,
                                     double *microseconds);

/* Brings X into the basis of `weight` and quantizes it as a product would, for several to share.
 * `codes` is [M, K] of x_code_dtype, or NMM_I8 for w4a4. `scales` is F32 [M, x_scale_cols]. */
NMM_API nmm_status nmm_quantize_activations(nmm_context *context, const nmm_weight *weight,
                                            const nmm_array *x, const nmm_array *codes,
                                            const nmm_array *scales, void *stream);

/* ---- Mixtures of experts ---- */

/* y[m] = sum over j, in order, of weights[m, j] * down[e](activation(gate) * (up + beta)), where
 * e = ids[m, j], and gate and up are the halves of gate_up[e](x[m]). An id that names no expert
 * adds nothing. What goes into `down`, and what comes out, is rounded to the dtype of X. */
typedef struct nmm_moe_call {
    const nmm_weight *gate_up; /* a stack of [2I, H]; or of [I, H], for activation(gate) alone */
    const nmm_weight *down;    /* a stack of [H, I] */
    nmm_array x, y;            /* floating point [M, H] */
    nmm_array ids;             /* I32 [M, k] */
    nmm_array weights;         /* floating point [M, k] */
    nmm_array gate_up_bias, down_bias; /* optional: floating point, a row for each expert */
    uint32_t activation;               /* one flag, such as NMM_GELU; 0 stands for NMM_SILU */
    float limit; /* if above 0, first gate = min(gate, limit), and up is clamped to +-limit */
    float alpha; /* NMM_SILU gives gate * sigmoid(alpha * gate); 0 stands for 1 */
    float beta;
    int32_t weights_on_input; /* they multiply x[m], and not the expert's result */
    void *workspace;          /* as in nmm_call */
    size_t workspace_bytes;
    void *stream;
    int64_t reserved[32];
} nmm_moe_call;

/* Runs both products as nmm_linear would, with NMM_OVERLAP and these options, which name no config
 * and no activation. It reads no routing on the host, so one CUDA graph serves any. */
NMM_API nmm_status nmm_moe(nmm_context *context, const nmm_moe_call *call,
                           const nmm_plan_options *options);
/* The workspace that nmm_moe needs for this call, which must be whole but for that. It is of the
 * order of M * k rows, but follows the configs, so a smaller M may need more. */
NMM_API nmm_status nmm_moe_workspace(nmm_context *context, const nmm_moe_call *call,
                                     const nmm_plan_options *options, size_t *bytes);

#ifdef __cplusplus
}
#endif
#endif
