#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "cuda/libraries.h"

#define AFTER_FORK                                                                                 \
    "CUDA does not work after fork; start workers by exec, or by Python's \"spawn\" method"

driver_api driver;

static pthread_once_t opened = PTHREAD_ONCE_INIT, initialized = PTHREAD_ONCE_INIT;
static int version, init_result;
static const char *missing_symbol;
static pid_t initializer;

static void open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    int (*get_version)(int *);
    if (!library || !find_function(library, "cuDriverGetVersion", (void *)&get_version) ||
        get_version(&version) != 0)
        return;
#define LIST_FUNCTION(member, symbol, parameters) {#symbol, (void *)&driver.member},
    const struct {
        const char *symbol;
        void *pointer;
    } functions[] = {DRIVER_FUNCTIONS(LIST_FUNCTION)};
    for (int i = 0; i < COUNT_OF(functions); i++) {
        if (!find_function(library, functions[i].symbol, functions[i].pointer))
            missing_symbol = functions[i].symbol;
    }
}

int driver_version(void) {
    pthread_once(&opened, open_driver);
    return version;
}

static void initialize(void) {
    initializer = getpid();
    init_result = driver.init(0);
}

nmm_status load_driver(void) {
    if (!driver_version())
        return FAIL(NMM_UNAVAILABLE, "no NVIDIA driver was found (libcuda.so.1); install one, or "
                                     "use the device \"cpu\"");
    if (version < OLDEST_DRIVER)
        return FAIL(NMM_UNAVAILABLE,
                    "the NVIDIA driver supports CUDA %d.%d; update it to release 525 or later",
                    version / 1000, version % 1000 / 10);
    if (missing_symbol)
        return FAIL(NMM_UNAVAILABLE, "the NVIDIA driver lacks %s; reinstall it", missing_symbol);
    pthread_once(&initialized, initialize);
    if (init_result == ERROR_NO_DEVICE)
        return FAIL(NMM_UNAVAILABLE, "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES");
    if (!init_result && initializer == getpid()) return NMM_OK;
    (void)driver_failure(init_result, "starting CUDA");
    return NMM_UNAVAILABLE;
}

static const char *advice_on(int result) {
    switch (result) {
    case ERROR_NOT_INITIALIZED: return "; " AFTER_FORK; /* if another library started it */
    case ERROR_DEVICE_UNAVAILABLE: return "; see its compute mode and its users in nvidia-smi";
    case ERROR_DRIVER_MISMATCH: return "; if the driver was just updated, restart the machine";
    case ERROR_CAPTURING: return "; this call waits, so make it before the graph's capture";
    default: return "";
    }
}

nmm_status driver_failure(int result, const char *doing) {
    if (initializer != getpid()) return FAIL(NMM_UNAVAILABLE, AFTER_FORK);
    const char *meaning = NULL;
    driver.error_string(result, &meaning);
    return FAIL(result == ERROR_OUT_OF_MEMORY ? NMM_OUT_OF_MEMORY : NMM_DEVICE_FAILED,
                "%s failed: %s (CUDA error %d)%s", doing, meaning ? meaning : "unknown", result,
                advice_on(result));
}
