// Passes that recompute the diagonal D from the small tables of tables/diagonal.py.

constexpr int HEIGHT = 4;  // rows that share one reading of a column's terms

// out = x / max(|D - shift|, least). A block takes blockDim.x columns of HEIGHT rows.
extern "C" __global__ void precondition(const double* of_rows, const double* of_columns,
                                        const double* fields, int field_stride, const short* terms,
                                        int n_terms, int rows, int columns, const i64* starts,
                                        const int* lengths, double shift, double least,
                                        const double* x, double* out, int y0) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = (blockIdx.y + y0) * HEIGHT;
    if (column >= lengths[min(first + HEIGHT, rows) - 1]) return;
    double value[HEIGHT], diagonal[HEIGHT];
    i64 row[HEIGHT];
    bool inside[HEIGHT];
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
        row[i] = min(first + i, rows - 1);
        inside[i] = first + i < rows && column < lengths[row[i]];
        value[i] = inside[i] ? x[starts[row[i]] + column] : 0.0;
        diagonal[i] = of_rows[row[i]] + of_columns[column];
    }
    for (int k = 0; k < n_terms; ++k) {
        const int term = terms[(i64)k * columns + column];
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) diagonal[i] += fields[row[i] * field_stride + term];
    }
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i)
        if (inside[i])
            out[starts[row[i]] + column] = value[i] / fmax(fabs(diagonal[i] - shift), least);
}

// out[row] = the lowest stored entry of D in that row. A warp takes one row.
extern "C" __global__ void row_minima(const double* of_rows, const double* of_columns,
                                      const double* fields, int field_stride, const short* terms,
                                      int n_terms, int rows, int columns, const int* lengths,
                                      double* out) {
    const i64 row = (i64)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row >= rows) return;
    double lowest = __longlong_as_double(0x7ff0000000000000);  // infinity
    for (int column = threadIdx.x % WARP; column < lengths[row]; column += WARP) {
        double diagonal = of_rows[row] + of_columns[column];
        for (int k = 0; k < n_terms; ++k)
            diagonal += fields[row * field_stride + terms[(i64)k * columns + column]];
        lowest = fmin(lowest, diagonal);
    }
    for (int step = WARP / 2; step > 0; step /= 2)
        lowest = fmin(lowest, __shfl_xor_sync(ALL_LANES, lowest, step));
    if (threadIdx.x % WARP == 0) out[row] = lowest;
}

// out[b, a] = a number in [-1, 1) that depends only on rows[b] and columns[a], by SplitMix64's
// finaliser. devices/cpu_vectors.py gives the same numbers.
extern "C" __global__ void noise(const unsigned long long* row_keys,
                                 const unsigned long long* column_keys, const i64* starts,
                                 const int* lengths, double* out, int y0) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    const i64 row = blockIdx.y + y0;
    if (column >= lengths[row]) return;
    unsigned long long bits = row_keys[row] + column_keys[column];
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    out[starts[row] + column] = (double)(i64)(bits >> 11) / (double)(1ll << 52) - 1.0;
}
