// The part of S^2 that is not constant: y += scale * sum over pq of E^alpha_qp E^beta_pq x.
//
// A beta link meets only the alpha links with the opposite label, which tables/observables.py lists
// by stretch of output columns. A warp owns one stretch of one output row. A list names a column at
// most once, so the sums build up in shared memory with no atomic addition. x may be only
// some of the rows, which leaves most sums zero; those are not written.

constexpr int STRETCH = 512;
constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
spin_flips(const int* heads, int rows, const int2* row_links, const int* list_starts, int labels,
           const int2* column_links, double scale, const double* x, i64 x_stride, double* y,
           const i64* starts, const int* lengths, int y0) {
    __shared__ double all_sums[WARPS][STRETCH];
    const int item = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (item >= rows) return;
    double* sums = all_sums[threadIdx.x / WARP];
    const int* head = heads + 3 * (i64)item;  // output row, first link, links
    const int stretch = blockIdx.y + y0, n_links = head[2];
    const int columns = lengths[head[0]] - stretch * STRETCH;
    if (columns <= 0) return;
    list_starts += (i64)stretch * labels;
    for (int c = lane; c < STRETCH; c += WARP) sums[c] = 0.0;
    for (int batch = 0; batch < n_links; batch += WARP) {
        // Each lane looks up one link's list; then the warp goes through them together.
        const int2 mine = row_links[head[1] + min(batch + lane, n_links - 1)];
        const int my_first = list_starts[mine.y >> 1], my_last = list_starts[(mine.y >> 1) + 1];
        for (int k = 0; k < min(WARP, n_links - batch); ++k) {
            const int source = __shfl_sync(ALL_LANES, mine.x, k);
            const int code = __shfl_sync(ALL_LANES, mine.y, k);
            const int first = __shfl_sync(ALL_LANES, my_first, k);
            const int last = __shfl_sync(ALL_LANES, my_last, k);
            __syncwarp();
#pragma unroll 2
            for (int e = first + lane; e < last; e += WARP) {
                const int2 alpha = __ldg(column_links + e);
                const double value = __ldg(x + source * x_stride + (alpha.y >> 1));
                sums[alpha.x % STRETCH] += signed_by(value, (alpha.y ^ code) << 31);
            }
        }
    }
    __syncwarp();
    y += starts[head[0]] + stretch * STRETCH;
    for (int c = lane; c < min(STRETCH, columns); c += WARP)
        if (sums[c] != 0.0) add(y + c, scale * sums[c]);
}
