#ifndef NMM_CLI_BUNDLE_H
#define NMM_CLI_BUNDLE_H

#include "cli/command.h"

/* nibblemm cache build */
nmm_status build_bundle(settings *s);

#endif
