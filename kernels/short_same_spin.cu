// A same-spin term of a cheap product: y[rows, :] += M x[sources, :] for each panel M.
//
// A warp takes a run of panels and 64 columns, which lie along the long side of the product. Lane
// 4g + t reads eight columns of the sources 2t and 2t + 1 of each step, and adds to the same columns
// of the rows 2t and 2t + 1 of each fragment. So operands go straight from L2 to the tensor cores, in
// whole lines. The warps of a block take neighbouring columns, and share the panels through L1.
// Blocks run through all panels for `chunks` chunks of columns before the next ones, which stay in L2.

constexpr int PANEL_ROWS = 48, TALLEST = PANEL_ROWS / 8;
constexpr int COLUMNS = 64;

// A lane's eight columns are consecutive where it can add them at once, and else 16 apart in pairs.
constexpr bool CONSECUTIVE = SHORT_FORM >= 90;
struct Eight { Pair pairs[4]; };

// `room` is the number of columns from the warp's first on, a multiple of 16.
__device__ __forceinline__ Eight load(const Half* from, int room) {
    Eight values = {};
    if (CONSECUTIVE) {
        if (8 * lane_g() < room)
            asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(values.pairs[0]), "=r"(values.pairs[1]), "=r"(values.pairs[2]),
                           "=r"(values.pairs[3]) : "l"(from));
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (16 * i < room) values.pairs[i] = __ldg((const Pair*)(from + 16 * i));
    }
    return values;
}

__device__ __forceinline__ void add(Half* to, const Eight& values, int room) {
#if SHORT_FORM >= 90
    if (8 * lane_g() < room)
        asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" : : "l"(to),
                     "r"(values.pairs[0]), "r"(values.pairs[1]), "r"(values.pairs[2]), "r"(values.pairs[3]));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (16 * i < room) add(to + 16 * i, values.pairs[i]);
#endif
}

// Row strides are given in bytes and 32 bits, which makes this one instruction.
template <class T> __device__ __forceinline__ T* row_at(T* matrix, unsigned row, unsigned stride) {
    return (T*)((const char*)matrix + (unsigned long long)row * stride);
}

// Reads the amplitudes of a run's steps two steps ahead of their use, and their sources three.
struct Feed {
    const int4* orders;  // two sources, each beside a fragment
    const Half* x;
    unsigned stride;
    int room, steps;
    int4 order;
    Eight ahead[2][2];

    __device__ __forceinline__ void advance() {
        ahead[0][0] = ahead[1][0], ahead[0][1] = ahead[1][1];
        if (steps-- > 0) {
            ahead[1][0] = load(row_at(x, order.x, stride), room);
            ahead[1][1] = load(row_at(x, order.z, stride), room);
            order = __ldg(orders += 4);
        }
    }
};

extern "C" __global__ void __launch_bounds__(256, 2)
short_same_spin(const int4* heads, int panels, int run, const int2* rows, const int4* orders,
                const Pair* fragments, const Half* x, i64 x_stride, Half* y, i64 y_stride,
                int columns, int chunks, int y0) {
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int first = blockIdx.x / chunks * run, last = min(first + run, panels) - 1;
    const int chunk = (blockIdx.y + y0) * chunks + blockIdx.x % chunks;
    const int left = (chunk * (blockDim.x / WARP) + warp) * COLUMNS, room = columns - left;
    if (room <= 0) return;
    const int column = left + (CONSECUTIVE ? 8 : 2) * lane_g();

    int4 head = __ldg(heads + first);  // first step, sources, fragments a step, first fragment
    const int4 final = __ldg(heads + last);
    orders += 4 * (i64)head.x + lane_t();
    Feed feed{orders, pinned(x + column), (unsigned)(2 * x_stride), room,
              final.x + (final.y + 7) / 8 - head.x, __ldg(orders)};
    feed.advance();
    feed.advance();
    const int end = final.w + final.z * ((final.y + 7) / 8);
    for (int fragment = head.w + threadIdx.x; fragment < end; fragment += blockDim.x)
        asm volatile("prefetch.global.L1 [%0];" : : "l"(fragments + (i64)fragment * WARP));
    fragments += (i64)head.w * WARP + threadIdx.x % WARP;
    y = pinned(y + column);
    rows += min(threadIdx.x % WARP, PANEL_ROWS / 2 - 1);
#pragma unroll 1
    for (int panel = first; panel <= last; ++panel) {
        const int2 two_rows = __ldg(rows + (i64)panel * (PANEL_ROWS / 2));
        const int tall = head.z;
        int sources = head.y;
        head = __ldg(heads + min(panel + 1, last));
        with_count<TALLEST>(tall, [&](auto count) {
            constexpr int T = decltype(count)::value;
            Pair sums[T][4][2] = {}, b[T];
#pragma unroll
            for (int j = 0; j < T; ++j) b[j] = __ldg(fragments + j * WARP);
#pragma unroll 1
            do {
                Pair a[4][2], now[T];
#pragma unroll
                for (int i = 0; i < 8; ++i)
                    a[i / 2][i % 2] = paired(feed.ahead[0][0].pairs[i / 2], feed.ahead[0][1].pairs[i / 2], i % 2);
                feed.advance();
                fragments += T * WARP;
#pragma unroll
                for (int j = 0; j < T; ++j) now[j] = b[j], b[j] = __ldg(fragments + j * WARP);
#pragma unroll
                for (int j = 0; j < T; ++j)
#pragma unroll
                    for (int i = 0; i < 4; ++i) mma(sums[j][i], a[i][0], a[i][1], now[j]);
            } while ((sources -= 8) > 0);
#pragma unroll
            for (int j = 0; j < T; ++j) {
#pragma unroll
                for (int e = 0; e < 2; ++e) {
                    const int row = __shfl_sync(ALL_LANES, e ? two_rows.y : two_rows.x, 4 * j + lane_t());
                    Eight values;
#pragma unroll
                    for (int i = 0; i < 4; ++i) values.pairs[i] = paired(sums[j][i][0], sums[j][i][1], e);
                    if (j < T - 1 || row >= 0) add(row_at(y, row, 2 * y_stride), values, room);
                }
            }
        });
    }
}

// The fragments in FP16, times `factor` and without the diagonal. A block takes one panel.
extern "C" __global__ void shorten_panels(const int4* heads, const int* rows, const int2* orders,
                                          const double* fragments, const int* own_sources,
                                          double factor, Half* out) {
    const int4 head = heads[blockIdx.x];
    const i64 elements = 64 * (i64)head.z * ((head.y + 7) / 8);
    for (i64 e = threadIdx.x; e < elements; e += blockDim.x) {
        const int step = e / 64 / head.z, tile = e / 64 % head.z;
        const int row = rows[(i64)blockIdx.x * PANEL_ROWS + 8 * tile + e / 8 % 8];
        const int source = orders[8 * (i64)(head.x + step) + e % 8].x;
        const i64 at = 64 * (i64)head.w + e;
        out[at] = row < 0 || own_sources[row] == source ? 0 : narrowed((float)(factor * fragments[at]));
    }
}
