/* What the tests share. Those that use `test_rig` run on the device that main() opens. */
#ifndef NMM_TESTS_HARNESS_H
#define NMM_TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>

#include "verify/tester.h"

#include <cmocka.h>

#define EXIT_SKIPPED 77

extern rig test_rig;

/* Opens the device that the program's argument names, or the CPU. Exits as skipped without it. */
void open_test_device(int argc, char **argv);
int begin_test(void **state);
int end_test(void **state);
/* Closes the device, and passes on the number of failed tests. */
int finish_tests(int failures);

#define TEST(name) static void name(void **state __attribute__((unused)))
#define RUN(name) cmocka_unit_test_setup_teardown(name, begin_test, end_test)

#define assert_ok(call) assert_status((call), NMM_OK, "", "", __FILE__, __LINE__)
/* The message must start with the operand's name, and state the rule. */
#define assert_refused(call, operand, rule)                                                        \
    assert_status((call), NMM_INVALID_ARGUMENT, (operand), (rule), __FILE__, __LINE__)
#define assert_fails(call, status, words)                                                          \
    assert_status((call), (status), "", (words), __FILE__, __LINE__)
void assert_status(nmm_status got, nmm_status expected, const char *start, const char *words,
                   const char *file, int line);

/* Random operands on the host. A test changes what it likes, and then places them. */
typedef struct fixture {
    ref_weight w;
    ref_product p;
    nmm_weight weight; /* on the device, as are the call's operands */
    nmm_call call;
} fixture;

nmm_format format_of(const char *scheme, int64_t n, int64_t k);
fixture *new_fixture(nmm_format format, int64_t m, nmm_dtype x_dtype, nmm_dtype y_dtype);
fixture *place(fixture *f);
nmm_problem problem_of(const fixture *f);

nmm_array on_device(nmm_array host);
nmm_array on_host(nmm_array placed);
nmm_array poisoned(nmm_dtype dtype, int64_t rows, int64_t cols);
void fill(const nmm_array *host, float value);
void assert_untouched(nmm_array placed);

#endif
