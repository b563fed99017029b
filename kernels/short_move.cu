// Copies or adds rectangles of short numbers; move.cu has the FP64 form.
//
// With a quarter of the bytes, finding the addresses would cost more than the move. So a block takes
// 64 x 64, and first notes where each of its rows and columns lies. A lane then takes two neighbours
// along whichever axis is contiguous, in one access where they form an aligned pair.

constexpr int SQUARE = 64;
constexpr int WARPS = 8, EACH = SQUARE / WARPS;
constexpr int NOWHERE = 1 << 30;

// A row or a column: its string, or one that puts it out of reach; and its part of each address.
struct Line { int string; i64 offsets[2]; };

// Calls body(e, i, j, addresses, places above the diagonal) for this thread's pairs, whose first
// elements are [i, j]; the second lies in the next column, or with DOWN in the next row.
template <bool DOWN, int SIDE, class Body>
__device__ __forceinline__ void visit(const Line (&lines)[2][SQUARE], Body body) {
    const Line first = lines[!DOWN][2 * threadIdx.x], second = lines[!DOWN][2 * threadIdx.x + 1];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int k = threadIdx.y + WARPS * e, sign = DOWN ? -1 : 1;
        const Line& line = lines[DOWN][k];
        const i64 at[2] = {line.offsets[SIDE] + first.offsets[SIDE], line.offsets[SIDE] + second.offsets[SIDE]};
        const int above[2] = {sign * (first.string - line.string), sign * (second.string - line.string)};
        body(e, DOWN ? 2 * threadIdx.x : k, DOWN ? k : 2 * threadIdx.x, at, above);
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
short_move(const Rectangle* __restrict__ rectangles, const double2* __restrict__ factors, int count,
           const i64* __restrict__ starts, const Half* __restrict__ source, Half* __restrict__ target,
           int adding) {
    __shared__ Half square[SQUARE][SQUARE + 2];
    __shared__ Line lines[2][SQUARE];  // the rows, and the columns
    const int number_of = find_rectangle(rectangles, count), thread = WARP * threadIdx.y + threadIdx.x;
    const Rectangle& r = rectangles[number_of];
    const unsigned across = ((unsigned)r.columns.size + SQUARE - 1) / SQUARE;
    const unsigned place = blockIdx.x - (unsigned)r.first_square;
    if (thread < SQUARE) {
        const int k = place / across * SQUARE + thread;
        const auto start = [&](const Side& side) {
            const int row = number(r.rows, side.rows, k);
            return side.row_stride ? side.offset + row * side.row_stride : __ldg(starts + side.offset + row);
        };
        lines[0][thread] = {-NOWHERE + 1};
        if (k < r.rows.size) lines[0][thread] = {number(r.rows, r.row_strings, k), {start(r.source), start(r.target)}};
    } else if (thread < 2 * SQUARE) {
        const int k = place % across * SQUARE + thread - SQUARE;
        const auto offset = [&](const Side& side) { return number(r.columns, side.columns, k) * side.column_stride; };
        const int string = k < r.columns.size ? number(r.columns, r.column_strings, k) : NOWHERE;
        lines[1][thread - SQUARE] = {string, {offset(r.source), offset(r.target)}};
    }
    __syncthreads();
    const int reach = min((int)r.reach, NOWHERE / 2);
    const float off = factors[number_of].x, on = factors[number_of].y;
    const auto together = [&](const i64 (&at)[2], const int (&above)[2]) {
        return max(above[0], above[1]) < reach && at[0] % 2 == 0 && at[1] == at[0] + 1;
    };

    // Where a factor is 0, nothing is read.
    Pair values[EACH];
    const auto read = [&](int e, int, int, const i64 (&at)[2], const int (&above)[2]) {
        const auto one = [&](int h) -> Pair {
            return above[h] < reach && (above[h] || on != 0.0f) ? __ldg(source + at[h]) : 0;
        };
        const bool both = together(at, above) && above[0] && above[1];
        values[e] = both ? __ldg((const Pair*)(source + at[0])) : one(0) | one(1) << 16;
    };
    const bool read_down = r.source.column_stride != 1;
    if (read_down) visit<true, 0>(lines, read);
    else visit<false, 0>(lines, read);
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int k = threadIdx.y + WARPS * e, lane = 2 * threadIdx.x;
        if (read_down) square[lane][k] = values[e], square[lane + 1][k] = values[e] >> 16;
        else *(Pair*)&square[k][lane] = values[e];
    }
    __syncthreads();

    // An element and its mirror image may be added to one place, hence atomics.
    const bool down = r.target.column_stride != 1;
    const auto write = [&](int, int i, int j, const i64 (&at)[2], const int (&above)[2]) {
        const Pair pair = narrowed((above[0] ? off : on) * widened(square[i][j]),
                                   (above[1] ? off : on) * widened(square[i + down][j + !down]));
        if (together(at, above)) {
            if (adding) add(target + at[0], pair);
            else *(Pair*)(target + at[0]) = pair;
            return;
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            if (above[h] >= reach) continue;
            if (adding) add_one(target + at[h], pair >> 16 * h);
            else target[at[h]] = pair >> 16 * h;
        }
    };
    if (down) visit<true, 1>(lines, write);
    else visit<false, 1>(lines, write);
}
