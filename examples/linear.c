/* Quantizes a layer and multiplies by it, on a GPU if there is one.
 *
 *     cc linear.c $(pkg-config --cflags --libs nibblemm) -lm && ./a.out nf4-g64
 */
#include <math.h>
#include <nibblemm.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 4, N = 512, K = 1024 };
static float w[N][K], x[M][K], y[M][N];

static void check(nmm_status status) {
    if (status == NMM_OK) return;
    fprintf(stderr, "%s\n", nmm_last_error());
    exit(1);
}

static nmm_array to_device(nmm_context *context, const void *host, int64_t rows, int64_t cols) {
    nmm_array array = {.dtype = NMM_F32, .rows = rows, .cols = cols};
    size_t bytes = (size_t)(rows * cols) * sizeof(float);
    check(nmm_allocate(context, bytes, &array.data));
    check(nmm_copy(context, array.data, host, bytes, NULL));
    return array;
}

static float noise(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) / (1 << 23) - 1;
}

static double relative_error(void) {
    double error = 0, norm = 0;
    for (int i = 0; i < M * N; i++) {
        double exact = 0;
        for (int k = 0; k < K; k++) exact += (double)x[i / N][k] * w[i % N][k];
        error += pow(y[i / N][i % N] - exact, 2);
        norm += exact * exact;
    }
    return sqrt(error / norm);
}

int main(int argc, char **argv) {
    for (int i = 0; i < N * K; i++) w[i / K][i % K] = noise();
    for (int i = 0; i < M * K; i++) x[i / K][i % K] = noise();

    nmm_context *context;
    nmm_device_info device;
    check(nmm_context_create(NULL, &context));
    check(nmm_context_describe(context, &device));

    /* A weight is a format, and bytes that the caller owns. */
    nmm_weight weight = {0};
    nmm_format_info format;
    check(nmm_format_parse(argc > 1 ? argv[1] : "w4a16-g128", N, K, NMM_BF16, &weight.format));
    check(nmm_format_describe(&weight.format, &format));
    weight.bytes = format.packed_bytes;
    check(nmm_allocate(context, weight.bytes, &weight.data));
    nmm_array dense = to_device(context, w, N, K);
    check(nmm_quantize(context, &dense, NULL, &weight, NULL));

    nmm_call call = {
        .weight = &weight, .x = to_device(context, x, M, K), .y = to_device(context, y, M, N)};
    check(nmm_linear(context, &call, NULL));
    check(nmm_copy(context, y, call.y.data, sizeof y, NULL));
    printf("%s on %s: %.2f bits a weight, relative error %.4f\n", format.scheme, device.device,
           8.0 * (double)weight.bytes / (N * K), relative_error());

    void *held[] = {weight.data, dense.data, call.x.data, call.y.data};
    for (int i = 0; i < 4; i++) check(nmm_free(context, held[i]));
    nmm_context_destroy(context);
    return 0;
}
