/* Timing by replaying one CUDA graph of back-to-back runs, which leaves the host out of it. */
#include <stdlib.h>

#include "cuda/gpu.h"

#define MAX_REPEATS 63

typedef struct stopwatch {
    void *stream, *graph, *instance;
    void *events[MAX_REPEATS + 1];
} stopwatch;

static nmm_status capture(stopwatch *w, timed_run run, void *argument, int count) {
    /* The stream is our own, so it first waits for whatever made the operands. */
    TRY(driver_status(driver.synchronize_context(), "the GPU's work"));
    TRY(driver_status(driver.create_stream(&w->stream, STREAM_NON_BLOCKING), "making a stream"));
    TRY(run(argument, 0, w->stream));
    TRY(driver_status(driver.begin_capture(w->stream, CAPTURE_RELAXED), "starting a capture"));
    nmm_status status = NMM_OK;
    for (int i = 0; i < count && status == NMM_OK; i++) status = run(argument, i, w->stream);
    int result = driver.end_capture(w->stream, &w->graph);
    TRY(status);
    if (result == 0) result = driver.instantiate_graph(&w->instance, w->graph, 0);
    return driver_status(result, "capturing a graph");
}

static int by_value(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* The first replay is a warm-up: the clock starts where it ends. */
static nmm_status replay(stopwatch *w, int repeats, float *median_ms) {
    int result = 0;
    for (int i = 0; i <= repeats && result == 0; i++)
        result = driver.create_event(&w->events[i], 0);
    for (int i = 0; i <= repeats && result == 0; i++) {
        result = driver.launch_graph(w->instance, w->stream);
        if (result == 0) result = driver.record_event(w->events[i], w->stream);
    }
    if (result == 0) result = driver.synchronize(w->stream);
    float times[MAX_REPEATS];
    for (int i = 0; i < repeats && result == 0; i++)
        result = driver.event_interval(&times[i], w->events[i], w->events[i + 1]);
    if (result != 0) return driver_failure(result, "timing");
    qsort(times, (size_t)repeats, sizeof *times, by_value);
    *median_ms = times[repeats / 2];
    return NMM_OK;
}

nmm_status gpu_time(nmm_context *context, timed_run run, void *argument, int count, int repeats,
                    double *microseconds) {
    visit v;
    stopwatch w = {0};
    float milliseconds = 0;
    TRY(enter_gpu(gpu_of(context), &v));
    nmm_status status = capture(&w, run, argument, count);
    if (status == NMM_OK)
        status = replay(&w, (int)larger(1, smaller(repeats, MAX_REPEATS)), &milliseconds);
    *microseconds = 1000.0 * milliseconds / count;
    for (int i = 0; i < COUNT_OF(w.events) && w.events[i]; i++) driver.destroy_event(w.events[i]);
    if (w.instance) driver.destroy_instance(w.instance);
    if (w.graph) driver.destroy_graph(w.graph);
    if (w.stream) driver.destroy_stream(w.stream);
    return leave_gpu(&v, status);
}
