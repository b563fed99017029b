// Density matrices, on the tables of tables/observables.py. In both matrix kernels a warp keeps a
// square of up to 32 x 32 sums in registers, and adds it to the result once.

constexpr int SIDE = 32;

// Same spin: out[label_i, label_j] += +-<bra[i, :], ket[j, :]> for strings i < j of one family.
// Small results come in several copies, which spreads the atomic additions.
extern "C" __global__ void __launch_bounds__(128)
overlaps(const int4* heads, int squares, const int2* members, const double* bra, i64 bra_stride,
         int bra_start, const double* ket, i64 ket_stride, int ket_start, int columns, int chunk,
         double* out, int labels, int copies, int y0) {
    const int square = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (square >= squares) return;
    const int g = lane_g(), t = lane_t();
    const int4 head = heads[square];  // first bra, bras, first ket, kets
    const int first = (blockIdx.y + y0) * chunk, last = min(columns, first + chunk);
    int bra_row[4], ket_row[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        bra_row[i] = g + 8 * i < head.y ? members[head.x + g + 8 * i].x - bra_start : -1;
        ket_row[i] = g + 8 * i < head.w ? members[head.z + g + 8 * i].x - ket_start : -1;
    }
    with_count<4>((head.w + 7) / 8, [&](auto count) {
        constexpr int T = decltype(count)::value;
        constexpr int DEPTH = T <= 2 ? 4 : 2;  // steps whose loads are in flight together
        double sums[2][T][4] = {};
        for (int column = first + t; column - t < last; column += 4 * DEPTH) {
            double a[DEPTH][4], b[DEPTH][T];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                const int c = column + 4 * d;
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    a[d][i] = c < last && bra_row[i] >= 0 ? __ldg(bra + bra_row[i] * bra_stride + c) : 0.0;
#pragma unroll
                for (int j = 0; j < T; ++j)
                    b[d][j] = c < last && ket_row[j] >= 0 ? __ldg(ket + ket_row[j] * ket_stride + c) : 0.0;
            }
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
                for (int j = 0; j < T; ++j) {
                    mma(sums[0][j], a[d][0], a[d][1], b[d][j]);
                    if (head.y > 16) mma(sums[1][j], a[d][2], a[d][3], b[d][j]);
                }
            }
        }
        double* copy = out + (i64)(square % copies) * labels * labels;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (bra_row[i] < 0) continue;
            const int2 left = members[head.x + g + 8 * i];
#pragma unroll
            for (int k = 0; k < 2 * T; ++k) {
                const int n = k / 2 * 8 + 2 * t + k % 2;
                if (n >= head.w) continue;
                const int2 right = members[head.z + n];
                if (left.x < right.x)
                    atomicAdd(copy + (i64)(left.y >> 1) * labels + (right.y >> 1),
                              signed_by(sums[i / 2][k / 2][i % 2 * 2 + k % 2], (left.y ^ right.y) << 31));
            }
        }
    });
}

// Opposite spins: out[rs, pq] += +-bra[b, a] <a|E_pq|a'> ket[b', a'] for each link b' -> b.
// A warp takes one row's links and one segment of a label group, and sums over the strings a.
extern "C" __global__ void __launch_bounds__(128, 4)
mixed_density(const int* row_heads, int items, const int2* links, const int* group_heads,
              const int* group_labels, const int* strings, const int4* words, const double* bra,
              const i64* starts, const int* lengths, const double* ket, i64 ket_stride, double* out,
              int labels, int y0) {
    const int item = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (item >= items) return;
    const int g = lane_g(), t = lane_t(), n_links = row_heads[3 * item + 2];
    const int* segment = group_heads + 3 * (blockIdx.y + y0);  // group, first step, steps
    const int steps = segment[2];
    ket = pinned(ket + row_heads[3 * item] * ket_stride);
    links += row_heads[3 * item + 1];
    strings += 4 * (i64)segment[1] + t;
    words += WARP * (i64)segment[1] + threadIdx.x % WARP;
    with_count<4>((n_links + 7) / 8, [&](auto count) {
        constexpr int T = decltype(count)::value;
        const double* row[T];
        int length[T], longest = 0;
#pragma unroll
        for (int j = 0; j < T; ++j) {
            const int other = links[min(g + 8 * j, n_links - 1)].x;
            row[j] = pinned(bra + starts[other]);
            length[j] = lengths[other];
            longest = max(longest, length[j]);
        }
        if (__all_sync(ALL_LANES, __ldg(strings - t) >= longest)) return;  // the strings ascend
        double sums[2][T][4] = {};
        int4 next_words = __ldg(words);
        int next_string = __ldg(strings);
        for (int step = 1; step <= steps; ++step) {
            const int word[4] = {next_words.x, next_words.y, next_words.z, next_words.w};
            double a[4], b[T];
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = word[i] >= 0 ? __ldg(ket + (word[i] >> 1)) : 0.0;
#pragma unroll
            for (int j = 0; j < T; ++j) b[j] = next_string < length[j] ? __ldg(row[j] + next_string) : 0.0;
            if (step < steps) {
                next_words = __ldg(words + WARP * step);
                next_string = __ldg(strings + 4 * step);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) a[i] = signed_by(a[i], word[i] << 31);
#pragma unroll
            for (int j = 0; j < T; ++j) {
                mma(sums[0][j], a[0], a[1], b[j]);
                mma(sums[1][j], a[2], a[3], b[j]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int label = group_labels[SIDE * segment[0] + g + 8 * i];
#pragma unroll
            for (int k = 0; k < 2 * T; ++k) {
                const int n = k / 2 * 8 + 2 * t + k % 2;
                const double sum = sums[i / 2][k / 2][i % 2 * 2 + k % 2];
                if (label >= 0 && n < n_links && sum != 0.0)
                    atomicAdd(out + (i64)(links[n].y >> 1) * labels + label,
                              signed_by(sum, links[n].y << 31));
            }
        }
    });
}

// squares[row] += the row's squared norm, and maxima[row] rises to its largest magnitude.
// A warp takes one row.
extern "C" __global__ void row_sizes(const double* x, i64 stride, int rows, int columns,
                                     double* squares, double* maxima) {
    const i64 row = (i64)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row >= rows) return;
    double square = 0.0, largest = 0.0;
#pragma unroll 4
    for (int column = threadIdx.x % WARP; column < columns; column += WARP) {
        const double value = __ldg(x + row * stride + column);
        square = fma(value, value, square);
        largest = fmax(largest, fabs(value));
    }
    square = warp_sum(square);
    for (int step = WARP / 2; step > 0; step /= 2)
        largest = fmax(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    if (threadIdx.x % WARP == 0) {
        squares[row] += square;
        maxima[row] = fmax(maxima[row], largest);
    }
}

// sums[row] += <x[row, :], y[row, :]>. A warp takes one row.
extern "C" __global__ void row_dots(const double* x, i64 x_stride, const double* y, i64 y_stride,
                                    int rows, int columns, double* sums) {
    const i64 row = (i64)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row >= rows) return;
    double sum = 0.0;
#pragma unroll 4
    for (int column = threadIdx.x % WARP; column < columns; column += WARP)
        sum = fma(__ldg(x + row * x_stride + column), __ldg(y + row * y_stride + column), sum);
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) sums[row] += sum;
}
