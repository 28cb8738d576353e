/* Where configs are checked and timed: one problem's operands, which are no caller's. */
#ifndef NMM_TUNE_TRACK_H
#define NMM_TUNE_TRACK_H

#include "tune/probe.h"
#include "tune/stage.h"

typedef struct track {
    stage stage;
    probe probe;
    problem problem;
    operands operands;
    /* Told the name of each config before its first run, and NULL once that has ended. */
    void (*watch)(const char *config_name);
} track;

/* A config on the track. */
typedef struct runner {
    config config;
    kernel *kernel;      /* from malloc; NULL until it is compiled, and once it has failed */
    double microseconds; /* of one run */
    char fault[160];     /* why it failed; empty if it has not */
} runner;

void track_open(track *t, nmm_context *device);
/* What a track runs in a problem's place. The same configs apply to both. */
problem track_problem(const problem *p);
/* Stages the operands of a track_problem(). It keeps the weight if only M has changed. */
nmm_status track_load(track *t, const problem *p);
/* Both succeed, and set the runner's fault, if the failure is that config's alone. */
nmm_status compile_runner(nmm_context *device, const problem *p, runner *r);
/* Runs it once and checks some rows of Y. The time includes the latency of a launch. */
nmm_status track_check(track *t, runner *r);
/* Queues one run of a checked runner, on the copy of the weight that is coldest. */
nmm_status track_run(track *t, const runner *r, void *stream);
void track_close(track *t);

#endif
