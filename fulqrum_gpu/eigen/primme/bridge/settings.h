/* Read ahead of every PRIMME source file, so that the release is compiled without edits. */

#include "common.h"

/* PRIMME updates its basis in slabs of rows, through scratch that is one slab high. Its GPU slab
 * is the whole vector, which nearly doubles the memory; ours is chosen for each solve. */
extern __thread int fulqrum_gpu_slab_rows;
#define HOST_SLAB_ROWS 512
#undef PRIMME_BLOCK_SIZE
#define PRIMME_BLOCK_SIZE IMPL(HOST_SLAB_ROWS, fulqrum_gpu_slab_rows)

/* The caller has compared the ranks' settings. PRIMME's own comparison sends hashes as floats, and
 * is the only part of a double-precision solve that needs the single-precision code. */
#undef PARALLEL_CHECK
#define PARALLEL_CHECK(value)
