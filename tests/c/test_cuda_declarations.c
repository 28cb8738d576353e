/* The library's own declarations of the driver API, against the toolkit's cuda.h if it is here. */
#include "harness.h"

#include "cuda/driver.h"
#include "cuda/kernels/arguments.h"

#if __has_include(<cuda.h>)
#include <cuda.h>

TEST(constants) {
#define COMPARE_CONSTANT(ours, theirs, value) assert_int_equal(ours, theirs);
    DRIVER_CONSTANTS(COMPARE_CONSTANT)
}

#define assert_same_place(ours, member, theirs, their_member)                                      \
    assert_int_equal(offsetof(ours, member), offsetof(theirs, their_member))

TEST(structs) {
    assert_int_equal(sizeof(launch_attribute), sizeof(CUlaunchAttribute));
    assert_same_place(launch_attribute, value, CUlaunchAttribute, value);
    assert_int_equal(sizeof(launch_config), sizeof(CUlaunchConfig));
    assert_same_place(launch_config, block, CUlaunchConfig, blockDimX);
    assert_same_place(launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes);
    assert_same_place(launch_config, stream, CUlaunchConfig, hStream);
    assert_same_place(launch_config, attributes, CUlaunchConfig, attrs);
    assert_same_place(launch_config, attribute_count, CUlaunchConfig, numAttrs);
    assert_int_equal(sizeof(copy_2d), sizeof(CUDA_MEMCPY2D));
    assert_same_place(copy_2d, from.memory_type, CUDA_MEMCPY2D, srcMemoryType);
    assert_same_place(copy_2d, from.device, CUDA_MEMCPY2D, srcDevice);
    assert_same_place(copy_2d, to.device, CUDA_MEMCPY2D, dstDevice);
    assert_same_place(copy_2d, to.pitch, CUDA_MEMCPY2D, dstPitch);
    assert_same_place(copy_2d, bytes, CUDA_MEMCPY2D, WidthInBytes);
    assert_int_equal(sizeof(pool_properties), sizeof(CUmemPoolProps));
    assert_same_place(pool_properties, device, CUmemPoolProps, location.id);
    assert_int_equal(sizeof(tensor_map), sizeof(CUtensorMap));
}

/* cuda.h maps a plain name to its newest symbol. Ours must be that one, unless it is known to have
 * a successor that older drivers lack. */
TEST(symbol_versions) {
#define QUOTED(symbol) #symbol
#define COMPARE_SYMBOL(member, symbol, parameters)                                                 \
    (void)sizeof(&(symbol)); /* it is declared */                                                  \
    assert_true(!strcmp(#symbol, QUOTED(symbol)) || !strcmp(#symbol, "cuEventElapsedTime"));
    DRIVER_FUNCTIONS(COMPARE_SYMBOL)
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(constants), cmocka_unit_test(structs),
                                       cmocka_unit_test(symbol_versions)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void) { return EXIT_SKIPPED; }
#endif
