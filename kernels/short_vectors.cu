// The solver's passes over short vectors, in FP32. A thread takes eight numbers at a time, and `n`
// and the strides count in eights.

constexpr int GROUP = 8;  // vectors that a thread handles at once
constexpr int THREADS = 256;

struct Eight { float at[8]; };

__device__ __forceinline__ Eight widened(uint4 bits) {
    const Pair pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = widened((Half)(pairs[i / 2] >> i % 2 * 16));
    return values;
}

__device__ __forceinline__ uint4 narrowed(const Eight& v) {
    return {narrowed(v.at[0], v.at[1]), narrowed(v.at[2], v.at[3]), narrowed(v.at[4], v.at[5]),
            narrowed(v.at[6], v.at[7])};
}

// partial[block, i] = this block's share of <vectors[i], other>, for up to GROUP vectors.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
short_dots(const uint4* vectors, i64 stride, int count, const uint4* other, i64 n, double* partial,
           int partial_stride) {
    __shared__ double of_warps[GROUP][THREADS / WARP];
    float sums[GROUP] = {};
    for (i64 e = (i64)blockIdx.x * THREADS + threadIdx.x; e < n; e += (i64)gridDim.x * THREADS) {
        uint4 bits[GROUP];
#pragma unroll
        for (int i = 0; i < GROUP; ++i)
            if (i < count) bits[i] = __ldg(vectors + i * stride + e);
        const Eight value = widened(__ldg(other + e));
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            if (i >= count) break;
            const Eight vector = widened(bits[i]);
            float sum = 0.0f;
#pragma unroll
            for (int k = 0; k < 8; ++k) sum = fmaf(vector.at[k], value.at[k], sum);
            sums[i] += sum;
        }
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
        const double sum = warp_sum(sums[i]);
        if (threadIdx.x % WARP == 0) of_warps[i][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= count) return;
    double total = 0.0;
    for (int warp = 0; warp < THREADS / WARP; ++warp) total += of_warps[threadIdx.x][warp];
    partial[(i64)blockIdx.x * partial_stride + threadIdx.x] = total;
}

// out[j] = sum over i of weights[j, i] vectors[used[i]], for R outputs.
// A thread reads all its inputs before it writes, so `out` may be rows of `vectors`.
template <int R>
__device__ __forceinline__ void combine(const float* weights, const int* used, int count,
                                        const uint4* vectors, i64 stride, uint4* out, i64 out_stride) {
    Eight sums[R] = {};
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
        const Eight vector = widened(vectors[__ldg(used + i) * stride]);
#pragma unroll
        for (int j = 0; j < R; ++j) {
            const float weight = __ldg(weights + j * count + i);
#pragma unroll
            for (int k = 0; k < 8; ++k) sums[j].at[k] = fmaf(weight, vector.at[k], sums[j].at[k]);
        }
    }
#pragma unroll
    for (int j = 0; j < R; ++j) out[j * out_stride] = narrowed(sums[j]);
}

// For one output, which takes few registers and so keeps more loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS)
short_sum(const float* weights, const int* used, int count, const uint4* vectors, i64 stride,
          uint4* out, i64 n) {
    const i64 e = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (e < n) combine<1>(weights, used, count, vectors + e, stride, out + e, 0);
}

// For up to GROUP outputs.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
short_combine(const float* weights, const int* used, int count, const uint4* vectors, i64 stride,
              uint4* out, i64 out_stride, int outputs, i64 n) {
    const i64 e = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (e >= n) return;
    with_count<GROUP>(outputs, [&](auto size) {
        combine<decltype(size)::value>(weights, used, count, vectors + e, stride, out + e, out_stride);
    });
}

// out += the sum of `count` vectors that lie side by side.
extern "C" __global__ void short_add_rows(const uint4* vectors, int count, uint4* out, i64 n) {
    const i64 e = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (e >= n) return;
    Eight sums = widened(out[e]);
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
        const Eight vector = widened(__ldg(vectors + i * n + e));
#pragma unroll
        for (int k = 0; k < 8; ++k) sums.at[k] += vector.at[k];
    }
    out[e] = narrowed(sums);
}

// y += (d - slack |d|) x, but y = 0 where d is infinite.
extern "C" __global__ void add_diagonal(const uint4* d, float slack, const uint4* x, uint4* y,
                                        i64 n) {
    const i64 e = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (e >= n) return;
    const Eight diagonal = widened(__ldg(d + e)), value = widened(__ldg(x + e));
    Eight sums = widened(y[e]);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const float gap = diagonal.at[k];
        sums.at[k] = isinf(gap) ? 0.0f : fmaf(gap - slack * fabsf(gap), value.at[k], sums.at[k]);
    }
    y[e] = narrowed(sums);
}

// out = factor x / max(|d - shift|, least).
extern "C" __global__ void divide(const uint4* d, float shift, float least, float factor,
                                  const uint4* x, uint4* out, i64 n) {
    const i64 e = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (e >= n) return;
    const Eight diagonal = widened(__ldg(d + e));
    Eight values = widened(x[e]);
#pragma unroll
    for (int k = 0; k < 8; ++k)
        values.at[k] *= __fdividef(factor, fmaxf(fabsf(diagonal.at[k] - shift), least));
    out[e] = narrowed(values);
}

// Between the two layouts of a stored vector. A block takes EACH x THREADS columns of one row.
constexpr int EACH = 4;

extern "C" __global__ void narrow(double factor, const double* __restrict__ x, const i64* starts,
                                  const int* lengths, Half* __restrict__ out, const i64* out_starts, int y0) {
    const int row = blockIdx.y + y0, length = lengths[row];
    x += starts[row], out += out_starts[row];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int column = (blockIdx.x * EACH + i) * THREADS + threadIdx.x;
        if (column < length) out[column] = narrowed((float)(factor * x[column]));
    }
}

extern "C" __global__ void widen(double factor, const Half* __restrict__ x, const i64* starts,
                                 const int* lengths, double* __restrict__ out, const i64* out_starts, int y0) {
    const int row = blockIdx.y + y0, length = lengths[row];
    x += starts[row], out += out_starts[row];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int column = (blockIdx.x * EACH + i) * THREADS + threadIdx.x;
        if (column < length) out[column] += factor * widened(x[column]);
    }
}

constexpr float LARGEST = 65504.0f;  // of FP16; infinity would mark a gap
constexpr int HEIGHT = 4;  // rows that share one reading of a column's terms

// out = factor (D - shift), from the tables of tables/diagonal.py. A block takes HEIGHT rows.
extern "C" __global__ void write_diagonal(const double* of_rows, const double* of_columns,
                                          const double* fields, int field_stride, const short* terms,
                                          int n_terms, int rows, int columns, const i64* starts,
                                          const int* lengths, double shift, double factor, Half* out,
                                          int y0) {
    const int column = blockIdx.x * THREADS + threadIdx.x, first = (blockIdx.y + y0) * HEIGHT;
    if (column >= lengths[min(first + HEIGHT, rows) - 1]) return;
    double diagonal[HEIGHT];
    i64 row[HEIGHT];
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
        row[i] = min(first + i, rows - 1);
        diagonal[i] = of_rows[row[i]] + of_columns[column] - shift;
    }
    for (int k = 0; k < n_terms; ++k) {
        const int term = terms[(i64)k * columns + column];
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) diagonal[i] += fields[row[i] * field_stride + term];
    }
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i)
        if (first + i < rows && column < lengths[row[i]])
            out[starts[row[i]] + column] = narrowed(fminf(factor * diagonal[i], LARGEST));
}
