// The sums of tables/line_sums.py, with the diagonal recomputed as in diagonal.cu.

constexpr int HEIGHT = 32;  // rows that share one atomic addition to each column's sums
constexpr int SUMS = 4;

// A block takes blockDim.x columns of HEIGHT rows. The three outputs must be zero.
extern "C" __global__ void line_sums(const double* of_rows, const double* of_columns,
                                     const double* fields, int field_stride, const short* terms,
                                     int n_terms, int rows, int columns, const i64* starts,
                                     const int* lengths, double energy, double least, double near,
                                     double scale, double faint, const double* row_factors,
                                     const double* column_factors, const double* x,
                                     double* row_sums, double* column_sums,
                                     unsigned long long* intruders, int y0) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % WARP;
    const int first = (blockIdx.y + y0) * HEIGHT, stop = min(first + HEIGHT, rows);
    const bool held = column < lengths[stop - 1];
    const double column_factor = held ? column_factors[column] : 0.0;
    double down[SUMS] = {};
    for (i64 row = first; row < stop; ++row) {
        const double value = column < lengths[row] ? x[starts[row] + column] : 0.0;
        if (!__any_sync(ALL_LANES, value != 0.0)) continue;
        double term[SUMS] = {};
        if (value != 0.0) {
            double gap = of_rows[row] + of_columns[column];
            for (int k = 0; k < n_terms; ++k)
                gap += fields[row * field_stride + terms[(i64)k * columns + column]];
            gap -= energy;
            const double size = fmax(fabs(gap), least), coupling = scale * fabs(value);
            term[0] = value * value;
            term[2] = term[0] / size;
            term[1] = gap <= -least ? term[2] : -term[2];
            term[3] = term[0] * size;
            if (coupling > faint && gap < coupling + near) {
                const unsigned long long bits = __float_as_uint((float)(coupling / size));
                atomicMax(intruders + row, bits << 32 | column);
            }
        }
        const double row_factor = row_factors[row];
#pragma unroll
        for (int k = 0; k < SUMS; ++k) {
            down[k] += row_factor * term[k];
            const double across = warp_sum(column_factor * term[k]);
            if (lane == 0) add(row_sums + (i64)k * rows + row, across);
        }
    }
#pragma unroll
    for (int k = 0; k < SUMS; ++k)
        if (held) add(column_sums + (i64)k * columns + column, down[k]);
}
