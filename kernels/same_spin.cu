// A same-spin term: y[rows, :] += M x[sources, :] for each dense panel M of tables/panels.py.
//
// A block of four warps takes a run of panels and 128 columns, which lie along the long side of the
// product. The steps of the run form one stream, whose operands are copied to shared memory several
// steps ahead, so no load is waited for, even where one panel ends and the next begins. Blocks run
// through all panels for two chunks of columns before the next two, so that those stay in L2 and a
// panel comes from DRAM once for both.

constexpr int PANEL_ROWS = 48, TALLEST = PANEL_ROWS / 8;
constexpr int COLUMNS = 4 * WARP, CHUNKS = 2;
constexpr int STAGES = 4;
constexpr int CREW = COLUMNS / 8;  // threads that copy one source and one fragment of each step

// Rows are padded so that the lanes of a fragment fall in different banks.
struct alignas(16) Step { double x[8][COLUMNS + 2], fragments[TALLEST][64]; };

// Row strides are given in bytes and 32 bits, which makes this one instruction.
template <class T> __device__ __forceinline__ T* row_at(T* matrix, unsigned row, unsigned stride) {
    return (T*)((const char*)matrix + (unsigned long long)row * stride);
}

// Copies the steps of a run in turn. All addresses are this thread's own.
struct Feed {
    const int2* orders;  // source, and fragment or -1
    const double *x, *fragments;
    unsigned x_stride, to_x, to_fragment;
    bool pairs;  // whether the chunk is whole and its rows are aligned
    int room, steps;
    int2 order;

    // `slot` is a step's offset in the ring.
    __device__ __forceinline__ void next(unsigned slot) {
        if (steps > 0) {
            const double* from = row_at(x, order.x, x_stride);
            if (pairs) {
#pragma unroll
                for (int i = 0; i < COLUMNS; i += 2 * CREW) copy_two(slot + to_x + 8 * i, from + i);
            } else {
#pragma unroll
                for (int i = 0; i < COLUMNS; i += CREW)
                    if (i < room) copy_one(slot + to_x + 8 * i, from + i);
            }
            if (order.y >= 0) {
#pragma unroll
                for (int i = 0; i < 64; i += 2 * CREW)
                    copy_two(slot + to_fragment + 8 * i, fragments + 64 * (i64)order.y + i);
            }
            order = __ldg(orders += 8);
            --steps;
        }
        commit_copies();
    }
};

// Adds sum[i] to out[8 i], where that is one of the `room` columns from `out` on.
__device__ __forceinline__ void put(const double (&sum)[4], double* out, bool whole, int room) {
    if (whole) {
        // Lanes take their columns in an order that lets each addition fill whole sectors of L2.
        const bool late = (unsigned)(i64)out % 64 < 8 * lane_g();
        double* body = late ? out : out + 8;
#pragma unroll
        for (int i = 0; i < 3; ++i) add(body + 8 * i, late ? sum[i] : sum[i + 1]);
        add(late ? out + 24 : out, late ? sum[3] : sum[0]);
    } else {
#pragma unroll
        for (int i = 0; i < 4 && 8 * i < room; ++i) add(out + 8 * i, sum[i]);
    }
}

extern "C" __global__ void __launch_bounds__(COLUMNS, 3)
same_spin(const int4* heads, int panels, int run, const int2* rows, const int2* orders,
          const double* fragments, const double* x, i64 x_stride, double* y, i64 y_stride,
          int columns, int y0) {
    __shared__ Step ring[STAGES];
    constexpr unsigned LAST_SLOT = (STAGES - 1) * sizeof(Step);
    const int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int first = blockIdx.x / CHUNKS * run, last = min(first + run, panels) - 1;
    const int left = ((blockIdx.y + y0) * CHUNKS + blockIdx.x % CHUNKS) * COLUMNS;
    const int width = min(COLUMNS, columns - left);
    if (width <= 0) return;

    int4 head = __ldg(heads + first);  // first step, sources, fragments a step, first fragment
    const int4 final = __ldg(heads + last);
    const bool pairs = (((i64)x / 8 | x_stride) & 1) == 0 && width == COLUMNS;
    const int crew = threadIdx.x / CREW, member = threadIdx.x % CREW;
    orders += 8 * (i64)head.x + crew;
    Feed feed{orders, pinned(x + left + (member << pairs)), pinned(fragments + 2 * member),
              (unsigned)(8 * x_stride), pinned(shared_address(ring[0].x[crew] + (member << pairs))),
              pinned(shared_address(ring[0].fragments[crew % TALLEST] + 2 * member)),
              pairs, width - member, final.x + (final.y + 7) / 8 - head.x, __ldg(orders)};
    unsigned slot = 0;
#pragma unroll 1
    for (; slot < LAST_SLOT; slot += sizeof(Step)) feed.next(slot);

    const int column = WARP * warp + lane_g();
    const unsigned my_x = pinned(shared_address(ring[0].x[2 * lane_t()] + column));
    const unsigned my_fragment = pinned(shared_address(ring[0].fragments[0] + 2 * lane));
    y = pinned(y + left + column);
    rows += min(lane, PANEL_ROWS / 2 - 1);
#pragma unroll 1
    for (int panel = first; panel <= last; ++panel) {
        const int2 two_rows = __ldg(rows + (i64)panel * (PANEL_ROWS / 2));
        const int tall = head.z;
        int sources = head.y;
        head = __ldg(heads + min(panel + 1, last));
        with_count<TALLEST>(tall, [&](auto count) {
            constexpr int T = decltype(count)::value;
            double sums[T][2][4] = {};
#pragma unroll 1
            do {
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                feed.next(slot);
                slot = slot == LAST_SLOT ? 0 : slot + sizeof(Step);
                double a[2][4];
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const int half = i / 4, source = i / 2 % 2, offset = 16 * half + 8 * (i % 2);
                    a[half][i % 4] = load_shared(my_x + slot + source * sizeof(ring->x[0]) + 8 * offset);
                }
#pragma unroll
                for (int j = 0; j < T; ++j) {
                    const double2 b = load_shared_pair(my_fragment + slot + j * sizeof(ring->fragments[0]));
                    mma(sums[j][0], a[0], b);
                    mma(sums[j][1], a[1], b);
                }
            } while ((sources -= 8) > 0);
#pragma unroll
            for (int j = 0; j < T; ++j) {
#pragma unroll
                for (int e = 0; e < 2; ++e) {
                    const int row = __shfl_sync(ALL_LANES, e ? two_rows.y : two_rows.x, 4 * j + lane_t());
                    if (j < T - 1 || row >= 0)
                        put({sums[j][0][e], sums[j][0][2 + e], sums[j][1][e], sums[j][1][2 + e]},
                            row_at(y, row, 8 * y_stride), width == COLUMNS, width - column);
                }
            }
        });
    }
}
