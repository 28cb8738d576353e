/* The two ways in which a file gives a weight's format. Each completes an entry, given its name. */
#ifndef NMM_FILE_DESCRIPTIONS_H
#define NMM_FILE_DESCRIPTIONS_H

#include "file/file.h"

nmm_status check_version(const char *version);

/* By keys of the metadata. */
nmm_status describe_from_notes(nmm_file *file, const char *scheme, nmm_file_entry *e);

/* By a label: text in a tensor that has the weight's name. */
bool is_label(const nmm_file *file, const tensor *t);
nmm_status describe_from_label(nmm_file *file, const tensor *label, nmm_file_entry *e);

#endif
