#include "cli/sweep_log.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/draft.h"
#include "base/files.h"
#include "cli/report.h"
#include "format/format.h"
#include "support/fields.h"

static nmm_status cannot_write(const sweep_log *log) {
    return FAIL(NMM_IO_FAILED, "cannot write %s: %m", log->path);
}

static void describe_setup(const settings *s, nmm_context *device, sweep_setup *setup) {
    nmm_device_info info = {0};
    device->backend->describe(device, &info);
    *setup = (sweep_setup){
        .processors = info.processors, .flags = plan_flags(s), .of_stacks = count_stacks(s) > 0};
    for (char *c = info.model; (c = strpbrk(c, ",\"\r\n"));) *c = ' ';
    fields trimmed = {0};
    add_field(&trimmed, info.model, info.model + strlen(info.model), " \t");
    memcpy(setup->model, trimmed.items->text, (size_t)trimmed.items->length);
    snprintf(setup->arch, sizeof setup->arch, "%s", info.arch);
    snprintf(setup->kernels, sizeof setup->kernels, "%.8s", device->backend->digest);
    snprintf(setup->dtype, sizeof setup->dtype, "%s", dtype_name(s->dtype));
}

static nmm_status read_earlier(sweep_log *log, const char *text, size_t bytes) {
    if (memcmp(text, sweep_header, bytes < strlen(sweep_header) ? bytes : strlen(sweep_header)) !=
        0)
        return REFUSE("%s exists, and is no sweep's file, or another program has saved it since; "
                      "name another, and give both to fit",
                      log->path);
    TRY(parse_sweep(log->path, text, bytes, &log->earlier));
    for (int i = 0; i < log->earlier.count; i++) {
        const sweep_setup *s = log->earlier.items[i].setup;
        if (memcmp(s, &log->setup, sizeof *s) != 0)
            return REFUSE(
                "%s holds a sweep of another setup (%s, %s, %d processors, kernels %s, %s, "
                "flags %u%s); name another file",
                log->path, s->model, s->arch, s->processors, s->kernels, s->dtype, s->flags,
                s->of_stacks ? ", stacks" : "");
    }
    bytes = whole_sweep_bytes(text, bytes);
    if (ftruncate(fileno(log->file), (off_t)bytes) != 0) return cannot_write(log);
    if (!bytes) fputs(sweep_header, log->file);
    return fflush(log->file) ? cannot_write(log) : NMM_OK;
}

nmm_status log_open(sweep_log *log, const settings *s, nmm_context *device) {
    *log = (sweep_log){.path = s->csv};
    describe_setup(s, device, &log->setup);
    struct stat facts;
    bool exists = !stat(log->path, &facts);
    if (exists && !S_ISREG(facts.st_mode))
        return FAIL(NMM_IO_FAILED, "cannot write %s: a sweep needs a regular file", log->path);
    if (exists && is_read_only(facts.st_mode))
        return FAIL(NMM_IO_FAILED, "cannot write %s: it is read-only", log->path);
    log->file = fopen(log->path, "a");
    if (!log->file) return cannot_write(log);
    if (flock(fileno(log->file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return REFUSE("another sweep is writing %s; give each shard its own file", log->path);
    blob old;
    TRY(read_whole_file(log->path, MAX_SWEEP_BYTES, &old));
    nmm_status status = read_earlier(log, old.data, old.bytes);
    free(old.data);
    return status;
}

static bool has_config(sweep_rows rows, const char *name) {
    for (int i = 0; i < rows.count; i++)
        if (!strcmp(rows.items[i].config->name, name)) return true;
    return false;
}

bool log_covers(const sweep_log *log, const bench_item *item) {
    sweep_rows rows = rows_at(&log->earlier, item->scheme, item->size);
    for (int i = 0; i < item->configs.count; i++)
        if (!has_config(rows, item->configs.items[i].name)) return false;
    return true;
}

nmm_status log_add(sweep_log *log, const bench_item *item, const runner *runners) {
    for (const runner *r = runners; r < runners + item->configs.count; r++)
        print_sweep_row(log->file, &(sweep_row){&log->setup, item->scheme, item->size, &r->config,
                                                r->kernel ? r->microseconds : NAN});
    return fflush(log->file) || ferror(log->file) ? cannot_write(log) : NMM_OK;
}

nmm_status log_close(sweep_log *log, nmm_status status) {
    bool closed = !log->file || !fclose(log->file);
    return closed || status != NMM_OK ? status : cannot_write(log);
}
