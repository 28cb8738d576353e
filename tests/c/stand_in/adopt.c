/* Part of each test that links the stand-in. The library takes it for NVRTC too, and what it
 * "compiles" reaches no cache but one that the test names. */
#include <stdlib.h>

__attribute__((constructor)) static void adopt(void) {
    setenv("NIBBLEMM_NVRTC", STAND_IN_PATH, 1);
    setenv("NIBBLEMM_CACHE_DIR", "/dev/null/cache", 1);
}
