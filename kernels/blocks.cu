// Moving rectangles of a block: target = source, or target += source.

constexpr int SQUARE = 32;

// A block takes blockDim.x columns of `height` rows.
extern "C" __global__ void copy_block(const double* __restrict__ source, i64 source_stride,
                                      double* __restrict__ target, i64 target_stride, int rows,
                                      int columns, int height, int add, int y0) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = (blockIdx.y + y0) * height;
    if (column >= columns) return;
#pragma unroll 4
    for (int row = first; row < min(rows, first + height); ++row) {
        double* out = target + row * target_stride + column;
        *out = source[row * source_stride + column] + (add ? *out : 0.0);
    }
}

// The same with the source transposed; `rows` and `columns` are the source's. Squares pass through
// shared memory so that reads and writes both coalesce. Blocks are 32 x 8 threads.
extern "C" __global__ void transpose_block(const double* __restrict__ source, i64 source_stride,
                                           double* __restrict__ target, i64 target_stride, int rows,
                                           int columns, int add, int y0) {
    __shared__ double square[SQUARE][SQUARE + 1];
    const int left = blockIdx.x * SQUARE, top = (blockIdx.y + y0) * SQUARE;
    const int lane = threadIdx.x;
    double old[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const int i = threadIdx.y + 8 * k;
        if (top + i < rows && left + lane < columns)
            square[i][lane] = source[(top + i) * source_stride + left + lane];
        const bool inside = left + i < columns && top + lane < rows;
        old[k] = add && inside ? target[(left + i) * target_stride + top + lane] : 0.0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const int i = threadIdx.y + 8 * k;
        if (left + i < columns && top + lane < rows)
            target[(left + i) * target_stride + top + lane] = old[k] + square[lane][i];
    }
}
