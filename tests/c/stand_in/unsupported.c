/* The library wants each of its symbols to exist. Those that no other file defines fail. */
#include "cuda/driver.h"

#define NOT_SUPPORTED 801
#define DEFINE_DEFAULT(member, symbol, parameters)                                                 \
    __attribute__((weak)) NMM_API int symbol(void) { return NOT_SUPPORTED; }
DRIVER_FUNCTIONS(DEFINE_DEFAULT)
/* The real NVRTC calls this in any driver that is loaded. */
DEFINE_DEFAULT(, cuGetExportTable, )
