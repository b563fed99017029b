// A same-spin term: y[rows, :] += M x[sources, :] for each dense panel M of tables/panels.py.
//
// A block of four warps takes a run of panels and 128 columns, which lie along the long side of the
// product. The steps of the run form one stream, whose operands are copied to shared memory several
// steps ahead, so no load is waited for, even where one panel ends and the next begins. Blocks run
// through all panels for one chunk of columns before the next, so that this chunk stays in L2.

constexpr int PANEL_ROWS = 32;
constexpr int COLUMNS = 4 * WARP;
constexpr int STAGES = 4;

// Rows are padded so that the lanes of a fragment fall in different banks.
struct alignas(16) Step { double x[4][COLUMNS + 4], fragments[PANEL_ROWS * 4]; };

struct alignas(16) Order { const double* source; int fragment, size; };  // size 0: no such step

struct Shared {
    Step ring[STAGES];
    Order orders[4][WARP];  // of each warp's next steps
    int4 heads[WARP];       // first step, steps, fragments a step, first fragment
    const int* sources;
    const double* x;
    i64 x_stride;
    int panels;
};

// Lane i prepares step `first` + i of the run; warp w takes source w of each step.
__device__ __forceinline__ void prepare(Shared& shared, int first) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int step = shared.heads[0].x + first + lane;
    int panel = 0;
    while (panel + 1 < shared.panels && shared.heads[panel + 1].x <= step) ++panel;
    const int4 head = shared.heads[panel];
    Order order{};
    if (step < head.x + head.y)
        order = {shared.x + __ldg(shared.sources + 4 * (i64)step + warp) * shared.x_stride,
                 head.w + (step - head.x) * head.z, head.z * WARP};
    __syncwarp();
    shared.orders[warp][lane] = order;
    __syncwarp();
}

// Copies the steps of a run in turn. A lane takes pairs of columns where the rows are aligned.
struct Feed {
    const double* fragments;
    int column, room;
    bool pairs;
    unsigned step = 0;

    __device__ __forceinline__ void next(Shared& shared) {
        if (step % WARP == 0) prepare(shared, step);
        const Order order = shared.orders[threadIdx.x / WARP][step % WARP];
        Step& slot = shared.ring[step++ % STAGES];
        double* to = slot.x[threadIdx.x / WARP] + column;
        const double* from = order.source + column;
        const int left = order.size ? room : 0;
        if (pairs) {
#pragma unroll
            for (int i = 0; i < COLUMNS; i += 2 * WARP) copy_two(i < left, to + i, from + i);
        } else {
#pragma unroll
            for (int i = 0; i < COLUMNS; i += WARP) copy_one(i < left, to + i, from + i);
        }
        copy_two(2 * threadIdx.x < order.size, slot.fragments + 2 * threadIdx.x,
                 fragments + (i64)order.fragment * WARP);
        commit_copies();
    }
};

template <int T>
__device__ __forceinline__ void multiply(Feed& feed, Shared& shared, int steps, int row, double* y,
                                         i64 y_stride, int width) {
    const int g = lane_g(), t = lane_t(), lane = threadIdx.x % WARP;
    double sums[2][T][4] = {};
#pragma unroll 1
    do {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        feed.next(shared);
        const Step& slot = shared.ring[feed.step % STAGES];
        const double* x = slot.x[t] + threadIdx.x - lane + g;
        const double a[4] = {x[0], x[8], x[16], x[24]};
#pragma unroll
        for (int j = 0; j < T; ++j) {
            const double b = slot.fragments[j * WARP + lane];
            mma(sums[0][j], a[0], a[1], b);
            mma(sums[1][j], a[2], a[3], b);
        }
    } while (--steps);
#pragma unroll
    for (int j = 0; j < T; ++j) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
            const int mine = __shfl_sync(ALL_LANES, row, 8 * j + 2 * t + e);
            if (mine < 0) continue;
            double* out = y + mine * y_stride;
            // Lanes take their columns in an order that lets each addition fill whole sectors of L2.
            const bool late = ((unsigned)(i64)out / 8 % 8 + g) & 8;
            const double sum[4] = {sums[0][j][e], sums[0][j][2 + e], sums[1][j][e], sums[1][j][2 + e]};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int column = g + 8 * (late ? i : (i + 1) % 4);
                if (column < width) add(out + column, late ? sum[i] : sum[(i + 1) % 4]);
            }
        }
    }
}

// `run` is at most 32 panels.
extern "C" __global__ void __launch_bounds__(COLUMNS, 4)
same_spin(const int4* heads, int panels, int run, const int* rows, const int* sources,
          const double* fragments, const double* x, i64 x_stride, double* y, i64 y_stride,
          int columns, int y0) {
    __shared__ Shared shared;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int first = blockIdx.x * run, count = min(run, panels - first);
    const int left = (blockIdx.y + y0) * COLUMNS, width = min(COLUMNS, columns - left);
    if (threadIdx.x < count) shared.heads[lane] = __ldg(heads + first + lane);
    if (threadIdx.x == 0)
        shared.sources = sources, shared.x = x + left, shared.x_stride = x_stride, shared.panels = count;
    __syncthreads();
    const bool pairs = (((i64)x / 8 | x_stride | width) & 1) == 0;
    Feed feed{pinned(fragments + 2 * threadIdx.x), lane << pairs, width - (lane << pairs), pairs};
#pragma unroll 1
    for (int stage = 1; stage < STAGES; ++stage) feed.next(shared);
    rows += (i64)first * PANEL_ROWS + lane;
    for (int panel = 0; panel < count; ++panel) {
        const int row = __ldg(rows + panel * PANEL_ROWS);
        const int4 head = shared.heads[panel];
        with_count<PANEL_ROWS / 8>(head.z, [&](auto count) {
            multiply<decltype(count)::value>(feed, shared, head.y, row, y + left + WARP * warp,
                                             y_stride, width - WARP * warp);
        });
    }
}
