/* Part of each test that links the stand-in: makes the library take it for NVRTC too. */
#include <stdlib.h>

__attribute__((constructor)) static void name_nvrtc(void) {
    setenv("NIBBLEMM_NVRTC", STAND_IN_PATH, 1);
}
