/* Running the command as a user would. */
#ifndef NMM_TESTS_SHELL_H
#define NMM_TESTS_SHELL_H

#include <sys/wait.h>

#include "harness.h"

#define OUTPUT_BYTES 65536

/* Runs a line in which `nibblemm` is the command, and returns all that it printed. */
static inline const char *run(int expected_exit, const char *line) {
    char script[1024], *output = temporary(OUTPUT_BYTES, 1);
    snprintf(script, sizeof script, "nibblemm() { '%s' \"$@\"; }; exec 2>&1; %s", NIBBLEMM_COMMAND,
             line);
    FILE *shell = popen(script, "r"); // NOLINT(cert-env33-c): as a user would
    assert_non_null(shell);
    assert_true(fread(output, 1, OUTPUT_BYTES, shell) < OUTPUT_BYTES);
    int status = pclose(shell);
    if (!WIFEXITED(status) || WEXITSTATUS(status) != expected_exit)
        fail_msg("%s: status %#x\n%s", line, status, output);
    return output;
}

static inline void assert_has(const char *text, const char *words) {
    if (!strstr(text, words)) fail_msg("no \"%s\" in:\n%s", words, text);
}

#endif
