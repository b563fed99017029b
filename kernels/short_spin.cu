// The spin flips of a cheap product; spin.cu has the FP64 form and its tables.
//
// A warp owns one stretch of one output row, and sums in FP32. A lane takes DEPTH entries of a list at
// a time, so that their amplitudes are on their way together.

constexpr int STRETCH = 512;
constexpr int WARPS = 8, DEPTH = 4;

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
short_spin_flips(const int* heads, int rows, const int2* row_links, const int* list_starts,
                 int labels, const int2* column_links, float scale, const Half* x, i64 x_stride,
                 Half* y, const i64* starts, const int* lengths, int y0) {
    __shared__ __align__(8) float all_sums[WARPS][STRETCH];
    const int item = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (item >= rows) return;
    float* sums = all_sums[threadIdx.x / WARP];
    const int* head = heads + 3 * (i64)item;  // output row, first link, links
    const int stretch = blockIdx.y + y0, n_links = head[2];
    const int columns = lengths[head[0]] - stretch * STRETCH;
    if (columns <= 0) return;
    list_starts += (i64)stretch * labels;
    for (int c = lane; c < STRETCH; c += WARP) sums[c] = 0.0f;
    for (int batch = 0; batch < n_links; batch += WARP) {
        // Each lane looks up one link's list; then the warp goes through those that are not empty.
        const int2 mine = row_links[head[1] + min(batch + lane, n_links - 1)];
        const int my_first = list_starts[mine.y >> 1], my_last = list_starts[(mine.y >> 1) + 1];
        unsigned waiting = __ballot_sync(ALL_LANES, batch + lane < n_links && my_first < my_last);
        while (waiting) {
            const int k = __ffs(waiting) - 1;
            waiting &= waiting - 1;
            const Half* source = x + __shfl_sync(ALL_LANES, mine.x, k) * x_stride;
            const int code = __shfl_sync(ALL_LANES, mine.y, k), last = __shfl_sync(ALL_LANES, my_last, k);
            __syncwarp();
            for (int e = __shfl_sync(ALL_LANES, my_first, k) + lane; e < last; e += DEPTH * WARP) {
                int2 alpha[DEPTH];
                Half value[DEPTH];
#pragma unroll
                for (int i = 0; i < DEPTH; ++i)
                    if (e + i * WARP < last) alpha[i] = __ldg(column_links + e + i * WARP);
#pragma unroll
                for (int i = 0; i < DEPTH; ++i)
                    if (e + i * WARP < last) value[i] = __ldg(source + ((unsigned)alpha[i].y >> 1));
#pragma unroll
                for (int i = 0; i < DEPTH; ++i)
                    if (e + i * WARP < last)
                        sums[(unsigned)alpha[i].x % STRETCH] += widened(value[i] ^ (alpha[i].y ^ code) << 15);
            }
        }
    }
    __syncwarp();
    y += starts[head[0]] + stretch * STRETCH;
    for (int c = 2 * lane; c < min(STRETCH, columns); c += 2 * WARP) {
        const float2 two = *(const float2*)(sums + c);
        if (two.x != 0.0f || two.y != 0.0f) add(y + c, narrowed(scale * two.x, scale * two.y));
    }
}
