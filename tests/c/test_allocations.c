/* Fails each allocation of a whole session in turn: the host's, and the stand-in driver's. The call
 * must say so or do without. LeakSanitizer checks the host's side of leaks. */
#include "harness.h"

#include "stand_in/stand_in.h"

static atomic_int calls_until_failure;

static bool fails_now(void) { return calls_until_failure && --calls_until_failure == 0; }

/* The linker sends the library's calls here. */
// NOLINTBEGIN(bugprone-*, cert-dcl*)
#define WRAP(type, name, parameters, arguments, failure)                                           \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters { return fails_now() ? (failure) : __real_##name arguments; }
WRAP(void *, malloc, (size_t bytes), (bytes), NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), NULL)
WRAP(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
WRAP(char *, strdup, (const char *text), (text), NULL)
WRAP(int, posix_memalign, (void **data, size_t unit, size_t bytes), (data, unit, bytes), 1)

int __wrap_asprintf(char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = fails_now() ? -1 : vasprintf(text, format, arguments);
    va_end(arguments);
    return length;
}
// NOLINTEND(bugprone-*, cert-dcl*)

typedef struct session {
    nmm_context_options options;
    fixture *product, *lut;
    nmm_array dense, table, perm, codes, scales, x_codes, x_scales;
    nmm_weight joined;
} session;

static session new_session(void) {
    enum { M = 3, N = 8, K = 128 };
    nmm_format gathering = format_of("w4a8-h64", N, K);
    gathering.has_perm = 1;
    session s = {.options = {under_test.device->device.device, .trees = SEEDS "/tree"},
                 .product = place(new_fixture(gathering, M, NMM_BF16, NMM_F32)),
                 .lut = place(new_fixture(format_of("lut2-g32-h32", N, K), M, NMM_F16, NMM_F16)),
                 .dense = on_device(random_floats(&(generator){0}, NMM_F32, N, K, ANY_VALUES)),
                 .table = on_device(random_floats(&(generator){0}, NMM_F32, 1, 4, ANY_VALUES)),
                 .codes = poisoned(NMM_U8, N, K),
                 .scales = poisoned(NMM_F32, N, 1),
                 .x_codes = poisoned(NMM_I8, M, K),
                 .x_scales = poisoned(NMM_F32, M, 1)};
    s.perm = on_device(s.product->w.plain.perm);
    gathering.n *= 2;
    s.joined = place(new_fixture(gathering, M, NMM_BF16, NMM_F32))->weight;
    return s;
}

static nmm_status use_weights(nmm_context *context, const session *s) {
    const nmm_weight *lut = &s->lut->weight, parts[] = {s->product->weight, s->product->weight};
    TRY(nmm_fit_table(context, &lut->format, &s->dense, NULL, &s->table, NULL));
    TRY(nmm_quantize(context, &s->dense, &(nmm_quantize_options){s->table, .search = 1}, lut,
                     NULL));
    TRY(nmm_dequantize(context, parts, &s->dense, NULL));
    nmm_plain plain = {s->codes, s->scales, .perm = s->perm, .byte_codes = 1};
    TRY(nmm_unpack(context, parts, &plain, NULL));
    TRY(nmm_pack(context, &plain, parts, NULL));
    return nmm_concat(context, parts, 2, &s->joined, NULL);
}

static nmm_status multiply(nmm_context *context, const session *s) {
    const nmm_call *call = &s->product->call;
    nmm_problem wanted = problem_of(s->product);
    wanted.max_m = 40;
    nmm_plan *plan;
    int64_t count;
    void *memory;
    TRY(nmm_allocate(context, 64, &memory));
    TRY(nmm_free(context, memory));
    TRY(nmm_list_configs(context, &wanted, NULL, NULL, 0, &count));
    TRY(nmm_plan_create(context, &wanted, NULL, &plan));
    nmm_plan_destroy(plan);
    TRY(nmm_quantize_activations(context, call->weight, &call->x, &s->x_codes, &s->x_scales, NULL));
    return nmm_linear(context, call, NULL);
}

static nmm_status use_everything(nmm_context *context, const session *s) {
    TRY(use_weights(context, s));
    return multiply(context, s);
}

static nmm_status tune_and_multiply(nmm_context *context, const session *s) {
    nmm_problem wanted = problem_of(s->product);
    nmm_plan_info info;
    context->device.cache_bytes = 1; /* so that few copies of the weight fill it */
    TRY(nmm_tune(context, &wanted, &(nmm_plan_options){.tuning_seconds = 0.01}, NULL, &info));
    return nmm_linear(context, &s->product->call, NULL);
}

/* One weight goes to memory of its own, and a stack to the caller's. */
static nmm_status load_from(nmm_context *context, const char *path, const char *name,
                            const char *stack) {
    nmm_file *file;
    nmm_weight own = {0}, given = {.bytes = 1 << 16};
    TRY(nmm_file_open(path, &file));
    nmm_status status = nmm_file_load(context, file, name, &own, NULL);
    if (status == NMM_OK) status = nmm_allocate(context, given.bytes, &given.data);
    if (status == NMM_OK) status = nmm_file_load(context, file, stack, &given, NULL);
    assert_ok(nmm_free(context, own.data));
    assert_ok(nmm_free(context, given.data));
    nmm_file_close(file);
    return status;
}

static nmm_status load_and_multiply(nmm_context *context, const session *s) {
    TRY(load_from(context, SEEDS "/file/model", "same", "stack"));
    TRY(load_from(context, SEEDS "/file/labels", "a.weight", "down"));
    return nmm_linear(context, &s->product->call, NULL);
}

typedef nmm_status (*work)(nmm_context *, const session *);

static nmm_status run_session(const session *s, work run) {
    nmm_context *context;
    TRY(nmm_context_create(&s->options, &context));
    nmm_status status = run(context, s);
    nmm_context_destroy(context);
    return status;
}

static void fail_each(atomic_int *countdown, const char *cache_dir, work run) {
    session s = new_session();
    s.options.cache_dir = cache_dir;
    assert_ok(run_session(&s, run));
    int held = stand_in.held, refusals = 0;
    for (int call = 1;; call++) {
        assert_ok(poison_operand(&under_test, &s.product->call.y));
        *countdown = call;
        nmm_status status = run_session(&s, run);
        bool failed_one = atomic_exchange(countdown, 0) == 0;
        assert_int_equal(stand_in.held, held);
        if (status != NMM_OK) assert_int_equal(status, NMM_OUT_OF_MEMORY);
        else if (!is_gpu(under_test.device)) assert_right(s.product);
        refusals += status != NMM_OK;
        if (!failed_one) break;
    }
    assert_true(refusals >= 10);
}

TEST(of_the_host) {
    fail_each(&calls_until_failure, "", use_everything);
    fail_each(&calls_until_failure, test_folder(), use_everything);
    fail_each(&calls_until_failure, "", load_and_multiply);
    if (!is_gpu(under_test.device)) fail_each(&calls_until_failure, "", tune_and_multiply);
}

TEST(of_the_driver_and_nvrtc) {
    if (!is_gpu(under_test.device)) skip();
    fail_each(&stand_in.calls_until_failure, "", use_everything);
    fail_each(&stand_in.calls_until_failure, "", load_and_multiply);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN(of_the_host), RUN(of_the_driver_and_nvrtc)};
    open_test_device(argc, argv);
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
