// The solver's passes over whole vectors. They index in 64 bits, which cuBLAS's usual interface
// does not, and each reads its operands once.

constexpr int GROUP = 8;  // vectors that a thread handles at once

// partial[warp, i] = this warp's share of <vectors[i], other>, for up to GROUP vectors.
extern "C" __global__ void dots(const double* vectors, i64 stride, int count, const double* other,
                                i64 n, double* partial, int partial_stride) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    double sums[GROUP] = {};
#pragma unroll 2
    for (i64 e = thread; e < n; e += (i64)gridDim.x * blockDim.x) {
        const double value = __ldg(other + e);
#pragma unroll
        for (int i = 0; i < GROUP; ++i)
            if (i < count) sums[i] = fma(__ldg(vectors + i * stride + e), value, sums[i]);
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
        const double sum = warp_sum(sums[i]);
        if (i < count && threadIdx.x % WARP == 0) partial[thread / WARP * partial_stride + i] = sum;
    }
}

// out[j] = keep * out[j] + sum over i of weights[j, i] vectors[i], for up to GROUP outputs.
// A thread reads all its inputs before it writes, so `out` may be rows of `vectors`.
extern "C" __global__ void combine(const double* weights, const double* vectors, i64 stride,
                                   int count, double* out, i64 out_stride, int outputs, double keep,
                                   i64 n) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e >= n) return;
    with_count<GROUP>(outputs, [&](auto size) {
        constexpr int R = decltype(size)::value;
        double sums[R];
#pragma unroll
        for (int j = 0; j < R; ++j) sums[j] = keep != 0.0 ? keep * out[j * out_stride + e] : 0.0;
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
            const double value = vectors[i * stride + e];
#pragma unroll
            for (int j = 0; j < R; ++j) sums[j] = fma(__ldg(weights + j * count + i), value, sums[j]);
        }
#pragma unroll
        for (int j = 0; j < R; ++j) out[j * out_stride + e] = sums[j];
    });
}

// out = sum over i of weights[i] (products[i] - value vectors[i]), and partial[warp] = this warp's
// share of its squared norm.
extern "C" __global__ void residual(const double* weights, double value, const double* vectors,
                                    const double* products, i64 n, int count, double* out,
                                    double* partial) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    double square = 0.0;
    for (i64 e = thread; e < n; e += (i64)gridDim.x * blockDim.x) {
        double sum = 0.0;
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
            const double term = fma(-value, __ldg(vectors + i * n + e), __ldg(products + i * n + e));
            sum = fma(__ldg(weights + i), term, sum);
        }
        out[e] = sum;
        square = fma(sum, sum, square);
    }
    square = warp_sum(square);
    if (threadIdx.x % WARP == 0) partial[thread / WARP] = square;
}

// out += the sum of `count` vectors that lie side by side.
extern "C" __global__ void add_rows(const double* vectors, int count, double* out, i64 n) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e >= n) return;
    double sum = out[e];
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += __ldg(vectors + i * n + e);
    out[e] = sum;
}

// y = keep * y + weight * x, for which no weights have to be copied to the GPU; y may be x.
extern "C" __global__ void add_scaled(double weight, const double* x, double keep, double* y,
                                      i64 n) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e < n) y[e] = fma(weight, x[e], keep != 0.0 ? keep * y[e] : 0.0);
}

// values = x[places]
extern "C" __global__ void take(const double* x, const i64* places, i64 n, double* values) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e < n) values[e] = x[places[e]];
}

// x[places] = values
extern "C" __global__ void put(double* x, const i64* places, i64 n, const double* values) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e < n) x[places[e]] = values[e];
}

// x[places] *= factor
extern "C" __global__ void scale_at(double* x, const i64* places, i64 n, double factor) {
    const i64 e = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (e < n) x[places[e]] *= factor;
}
