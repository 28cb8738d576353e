/* The hooks of a writer that needs no barrier and no warp of its own. */
#pragma once
#include "cuda/kernels/writer.cuh"

#define OUTPUT_STAGES 0
INLINE void init_writer(const product_arguments &) {}
INLINE void start_writer() {}
INLINE void stop_writer(bool) {}
INLINE void serve_writer(const product_arguments &, const output_maps &) {}
INLINE void open_output_stage(const product_arguments &, const output_maps &, cursor, tile, int) {}
