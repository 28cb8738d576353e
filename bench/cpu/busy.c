/* Processes that compete for the cores while they are told to. */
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
