/* Who else gets the cores: processes that compete while they are told to, or nobody. */
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "contender.h"

static pid_t processes[MAX_BUSY];
static int count;

void start_busy_processes(int wanted) {
    pid_t parent = getpid();
    for (; count < wanted; count++) {
        processes[count] = fork();
        if (processes[count] < 0) die("cannot start a busy process");
        if (processes[count]) continue;
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) _exit(1);
        for (volatile int orphan = getppid() != parent; !orphan;) {
        }
        _exit(0);
    }
    set_busy(false);
}

void set_busy(bool busy) {
    for (int i = 0; i < count; i++) kill(processes[i], busy ? SIGCONT : SIGSTOP);
}

void set_real_time(int threads, bool real_time) {
    struct sched_param priority = {.sched_priority = real_time ? 50 : 0};
#pragma omp parallel num_threads(threads)
    if (sched_setscheduler(0, real_time ? SCHED_FIFO : SCHED_OTHER, &priority) != 0)
        die("cannot change to real-time priority");
}
