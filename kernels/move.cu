// Copies or adds rectangles of a matrix from one layout to another: target = factor * source.
//
// tables/moves.py defines the table, which has a row for each rectangle. One launch takes them all,
// so its cost does not grow with the number of symmetry blocks or of peers. A block of threads
// takes a square of 32 x 32, which passes through shared memory, so that each side can be read or
// written along whichever of its axes is contiguous.

constexpr int SQUARE = 32;
constexpr int WARPS = 4, EACH = SQUARE / WARPS;

// Calls body(e, i, j, address, on the diagonal) for this thread's elements [i, j] of a square.
template <bool LANES_DOWN, class Body>
__device__ __forceinline__ void visit(const Rectangle& r, const Side& side, const i64* starts,
                                      int top, int left, Body body) {
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int i = LANES_DOWN ? threadIdx.x : threadIdx.y + WARPS * e;
        const int j = LANES_DOWN ? threadIdx.y + WARPS * e : threadIdx.x;
        const int above = number(r.columns, r.column_strings, left + j) - number(r.rows, r.row_strings, top + i);
        if (top + i < (int)r.rows.size && left + j < (int)r.columns.size && above < (int)r.reach) {
            const int row = number(r.rows, side.rows, top + i);
            const i64 start = side.row_stride ? side.offset + row * side.row_stride : __ldg(starts + side.offset + row);
            body(e, i, j, start + number(r.columns, side.columns, left + j) * side.column_stride, above == 0);
        }
    }
}

// A rectangle's factors are those off and on the diagonal. Where one is 0, nothing is read.
extern "C" __global__ void __launch_bounds__(WARPS * WARP)
move(const Rectangle* __restrict__ rectangles, const double2* __restrict__ factors, int count,
     const i64* __restrict__ starts, const double* __restrict__ source, double* __restrict__ target,
     int adding) {
    __shared__ double square[SQUARE][SQUARE + 1];
    const int low = find_rectangle(rectangles, count);
    const Rectangle& r = rectangles[low];
    const double2 factor = factors[low];
    const unsigned across = ((unsigned)r.columns.size + SQUARE - 1) / SQUARE;
    const unsigned place = blockIdx.x - (unsigned)r.first_square;
    const int top = place / across * SQUARE, left = place % across * SQUARE;

    double values[EACH] = {};
    const auto read = [&](int e, int, int, i64 at, bool diagonal) {
        if (!diagonal || factor.y != 0.0) values[e] = __ldg(source + at);
    };
    if (r.source.column_stride == 1) {
        visit<false>(r, r.source, starts, top, left, read);
#pragma unroll
        for (int e = 0; e < EACH; ++e) square[threadIdx.y + WARPS * e][threadIdx.x] = values[e];
    } else {
        visit<true>(r, r.source, starts, top, left, read);
#pragma unroll
        for (int e = 0; e < EACH; ++e) square[threadIdx.x][threadIdx.y + WARPS * e] = values[e];
    }
    __syncthreads();

    // An element and its mirror image may be added to one place, hence atomics.
    const auto write = [&](int, int i, int j, i64 at, bool diagonal) {
        const double value = (diagonal ? factor.y : factor.x) * square[i][j];
        if (adding) add(target + at, value);
        else target[at] = value;
    };
    if (r.target.column_stride == 1) visit<false>(r, r.target, starts, top, left, write);
    else visit<true>(r, r.target, starts, top, left, write);
}
