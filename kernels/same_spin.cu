// A same-spin term: y[rows, :] += M x[sources, :] for each dense panel M of tables/panels.py.
//
// A warp takes one panel and 32 columns, with the columns along the long side of the product.
// Both operands go straight from cache to registers: the warps of a block share a panel's
// fragments, or a clique's source rows, through L1. Blocks run through all panels for one chunk of
// columns before the next, so that this chunk of x and y stays in L2.

constexpr int PANEL_ROWS = 32;

template <int T>
__device__ __forceinline__ void multiply(int steps, const int* rows, const int* sources,
                                         const double* fragments, const double* x, i64 x_stride,
                                         double* y, i64 y_stride, int first, int columns) {
    constexpr int DEPTH = T <= 2 ? 4 : 2;  // steps whose loads are in flight together
    const int g = lane_g(), t = lane_t();
    x = pinned(x + first + g);
    y += first + g;
    const int room = columns - first - g;
    sources += t;
    fragments += threadIdx.x % WARP;
    double sums[2][T][4] = {};
    int source[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) source[d] = d < steps ? __ldg(sources + 4 * d) : 0;
    for (; steps > 0; steps -= DEPTH) {
        double a[DEPTH][4], b[DEPTH][T];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const double* row = pinned(x + source[d] * x_stride);
#pragma unroll
            for (int i = 0; i < 4; ++i) a[d][i] = d < steps && 8 * i < room ? __ldg(row + 8 * i) : 0.0;
#pragma unroll
            for (int j = 0; j < T; ++j) b[d][j] = d < steps ? __ldg(fragments + (d * T + j) * WARP) : 0.0;
        }
        sources += 4 * DEPTH;
        fragments += DEPTH * T * WARP;
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) source[d] = DEPTH + d < steps ? __ldg(sources + 4 * d) : 0;
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            if (d < steps) {
#pragma unroll
                for (int j = 0; j < T; ++j) {
                    mma(sums[0][j], a[d][0], a[d][1], b[d][j]);
                    mma(sums[1][j], a[d][2], a[d][3], b[d][j]);
                }
            }
        }
    }
#pragma unroll
    for (int j = 0; j < T; ++j) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
            const int row = __ldg(rows + 8 * j + 2 * t + e);
            double* out = pinned(y + row * y_stride);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                add_if(row >= 0 && 8 * i < room, out + 8 * i, sums[i / 2][j][i % 2 * 2 + e]);
        }
    }
}

// blockDim.x columns by blockDim.y panels.
extern "C" __global__ void __launch_bounds__(512, 1)
same_spin(const int4* heads, int panels, const int* rows, const int* sources,
          const double* fragments, const double* x, i64 x_stride, double* y, i64 y_stride,
          int columns, int y0) {
    const int panel = blockIdx.x * blockDim.y + threadIdx.y;
    const int first = (blockIdx.y + y0) * blockDim.x + threadIdx.x / WARP * WARP;
    if (panel >= panels || first >= columns) return;
    const int4 head = __ldg(heads + panel);  // first step, steps, fragments a step, first fragment
    with_count<PANEL_ROWS / 8>(head.z, [&](auto count) {
        multiply<decltype(count)::value>(head.y, rows + (i64)panel * PANEL_ROWS,
                                         sources + 4 * (i64)head.x, fragments + WARP * (i64)head.w,
                                         x, x_stride, y, y_stride, first, columns);
    });
}
