/* The device code, which the build turns into strings. */
#ifndef NMM_CUDA_EMBEDDED_H
#define NMM_CUDA_EMBEDDED_H

extern const int embedded_count;
extern const char embedded_digest[];
extern const char *const embedded_names[], *const embedded_texts[];

#endif
