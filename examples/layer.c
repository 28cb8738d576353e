/* Runs the first decoder layer of SmolLM2-135M from a file of save_model or save_pretrained, and
 * prints a line of its output for each token. With no tokens, it lists the file's weights.
 *
 *     cc layer.c $(pkg-config --cflags --libs nibblemm) -lm && ./a.out smol.safetensors 504 3575
 *
 * The seven products run on a GPU if there is one. The rest is plain C, on the host.
 */
#include <math.h>
#include <nibblemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From the model's config.json. The file gives all other sizes. */
#define HEAD 64
#define ROPE_THETA 100000.0
#define NORM_EPSILON 1e-5
#define LAYER "model.layers.0."

static nmm_context *context;
static nmm_file *file;

static void require(int holds, const char *message) {
    if (holds) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(nmm_status status) { require(status == NMM_OK, nmm_last_error()); }

/* A matrix on the host: a row for each token. */
typedef struct matrix {
    float *at;
    int64_t rows, cols;
} matrix;

static size_t bytes_of(matrix m) { return (size_t)(m.rows * m.cols) * sizeof(float); }

static matrix new_matrix(int64_t rows, int64_t cols) {
    matrix m = {calloc((size_t)(rows * cols), sizeof(float)), rows, cols};
    require(m.at != NULL, "out of memory");
    return m;
}

static float widen(uint16_t bits, nmm_dtype dtype) {
    int places = dtype == NMM_BF16 ? 7 : 10, bias = dtype == NMM_BF16 ? 127 : 15;
    int exponent = (bits & 0x7FFF) >> places, digits = bits & ((1 << places) - 1);
    float value =
        ldexpf((float)(exponent ? digits + (1 << places) : 2 * digits), exponent - bias - places);
    return bits >> 15 ? -value : value;
}

/* One row of an ordinary tensor, such as a norm's gains or an embedding. */
static void read_row(const char *name, size_t row, int64_t cols, float *to) {
    const nmm_file_entry *tensor;
    check(nmm_file_find(file, name, &tensor));
    nmm_dtype dtype = tensor->dtype;
    size_t bytes = (size_t)cols * (dtype == NMM_F32 ? 4 : 2);
    check(nmm_file_read(file, name, row * bytes, bytes, to));
    require(dtype == NMM_F32 || dtype == NMM_F16 || dtype == NMM_BF16, "a tensor holds no floats");
    require(tensor->axes && tensor->shape[tensor->axes - 1] == cols, "a tensor has another width");
    for (int64_t i = cols - 1; i >= 0 && dtype != NMM_F32; i--) {
        uint16_t bits;
        memcpy(&bits, (char *)to + 2 * i, 2);
        to[i] = widen(bits, dtype);
    }
}

static nmm_array to_device(matrix m) {
    nmm_array array = {.dtype = NMM_F32, .rows = m.rows, .cols = m.cols};
    check(nmm_allocate(context, bytes_of(m), &array.data));
    check(nmm_copy(context, array.data, m.at, bytes_of(m), NULL));
    return array;
}

/* activation(x * W^T), plus `residual` if there is one. An engine would load each weight once. */
static matrix multiply(matrix x, const char *name, uint32_t activation, const matrix *residual) {
    nmm_weight weight = {0};
    check(nmm_file_load(context, file, name, &weight, NULL));
    matrix y = new_matrix(x.rows, weight.format.n);
    nmm_call call = {
        .weight = &weight, .x = to_device(x), .y = to_device(residual ? *residual : y)};
    call.operands = &(nmm_operand){NMM_RESIDUAL, call.y};
    call.operand_count = residual != NULL;
    check(nmm_linear(context, &call, &(nmm_plan_options){.flags = activation}));
    check(nmm_copy(context, y.at, call.y.data, bytes_of(y), NULL));
    void *held[] = {weight.data, call.x.data, call.y.data};
    for (int i = 0; i < 3; i++) check(nmm_free(context, held[i]));
    return y;
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static matrix rms_norm(matrix x, const char *gains) {
    matrix y = new_matrix(x.rows, x.cols);
    for (int64_t t = 0; t < x.rows; t++) {
        float *from = x.at + t * x.cols, *to = y.at + t * x.cols;
        double root = sqrt(dot(from, from, x.cols) / (double)x.cols + NORM_EPSILON);
        read_row(gains, 0, x.cols, to);
        for (int64_t i = 0; i < x.cols; i++) to[i] *= (float)(from[i] / root);
    }
    return y;
}

/* The rotary position embedding: in each head, element i turns with element i + HEAD / 2. */
static void rotate(matrix m) {
    for (int64_t at = 0; at < m.rows * m.cols; at += HEAD) {
        int64_t position = at / m.cols;
        for (int i = 0; i < HEAD / 2; i++) {
            double angle = (double)position * pow(ROPE_THETA, -2.0 * i / HEAD);
            double a = m.at[at + i], b = m.at[at + i + HEAD / 2];
            m.at[at + i] = (float)(a * cos(angle) - b * sin(angle));
            m.at[at + i + HEAD / 2] = (float)(a * sin(angle) + b * cos(angle));
        }
    }
}

/* Causal attention, in which neighbouring heads of `q` share one of `k` and `v`. */
static matrix attend(matrix q, matrix k, matrix v) {
    matrix y = new_matrix(q.rows, q.cols);
    for (int64_t at = 0; at < q.rows * q.cols; at += HEAD) {
        int64_t shared = at % q.cols / HEAD / (q.cols / k.cols) * HEAD;
        double most = -INFINITY, total = 0, sums[HEAD] = {0};
        for (int64_t t = 0; t <= at / q.cols; t++) {
            double score = dot(q.at + at, k.at + t * k.cols + shared, HEAD) / sqrt(HEAD);
            double kept = exp(fmin(most - score, 0)), added = exp(fmin(score - most, 0));
            for (int i = 0; i < HEAD; i++)
                sums[i] = sums[i] * kept + added * v.at[t * v.cols + shared + i];
            total = total * kept + added;
            most = fmax(most, score);
        }
        for (int i = 0; i < HEAD; i++) y.at[at + i] = (float)(sums[i] / total);
    }
    return y;
}

static matrix run_layer(matrix x) {
    matrix normed = rms_norm(x, LAYER "input_layernorm.weight");
    matrix q = multiply(normed, LAYER "self_attn.q_proj.weight", 0, NULL);
    matrix k = multiply(normed, LAYER "self_attn.k_proj.weight", 0, NULL);
    matrix v = multiply(normed, LAYER "self_attn.v_proj.weight", 0, NULL);
    require(k.cols % HEAD == 0 && q.cols % k.cols == 0 && v.cols == k.cols,
            "the heads are not SmolLM2's");
    rotate(q);
    rotate(k);
    matrix mixed = attend(q, k, v);
    matrix middle = multiply(mixed, LAYER "self_attn.o_proj.weight", 0, &x);

    matrix renormed = rms_norm(middle, LAYER "post_attention_layernorm.weight");
    matrix gate = multiply(renormed, LAYER "mlp.gate_proj.weight", NMM_SILU, NULL);
    matrix up = multiply(renormed, LAYER "mlp.up_proj.weight", 0, NULL);
    require(gate.cols == up.cols, "gate_proj and up_proj differ in width");
    for (int64_t i = 0; i < up.rows * up.cols; i++) up.at[i] *= gate.at[i];
    matrix y = multiply(up, LAYER "mlp.down_proj.weight", 0, &middle);

    matrix done[] = {normed, q, k, v, mixed, middle, renormed, gate, up};
    for (size_t i = 0; i < sizeof done / sizeof *done; i++) free(done[i].at);
    return y;
}

static void print_outputs(char **tokens, int count) {
    const nmm_file_entry *first;
    check(nmm_file_find(file, LAYER "self_attn.q_proj.weight", &first));
    require(first->format.family != NMM_FAMILY_NONE, "the layer is not quantized");
    matrix x = new_matrix(count, first->format.k);
    for (int t = 0; t < count; t++) {
        char *end;
        unsigned long id = strtoul(tokens[t], &end, 10);
        require(end > tokens[t] && !*end && id <= INT32_MAX, "give each token by its id");
        read_row("model.embed_tokens.weight", id, x.cols, x.at + t * x.cols);
    }
    check(nmm_context_create(NULL, &context));
    matrix y = run_layer(x);
    nmm_context_destroy(context);
    for (int64_t i = 0; i < y.rows * y.cols; i++)
        printf("%.7g%c", y.at[i], (i + 1) % y.cols ? ' ' : '\n');
    free(x.at);
    free(y.at);
}

static void list_weights(void) {
    const nmm_file_entry *entries;
    int64_t count;
    check(nmm_file_list(file, &entries, &count));
    for (int64_t i = 0; i < count; i++) {
        const nmm_format *format = &entries[i].format;
        nmm_format_info info;
        if (format->family == NMM_FAMILY_NONE) continue;
        check(nmm_format_describe(format, &info));
        printf("%s: %s, %lldx%lld\n", entries[i].name, info.scheme, (long long)format->n,
               (long long)format->k);
    }
}

int main(int argc, char **argv) {
    require(argc > 1, "usage: layer FILE [TOKEN_ID...]");
    check(nmm_file_open(argv[1], &file));
    if (argc > 2) print_outputs(argv + 2, argc - 2);
    else list_weights();
    nmm_file_close(file);
    return 0;
}
