// Between a packed triangle p (tables/triangle.py) and a rectangle of the whole matrix, whose first
// element is [top, left]. Squares above the diagonal pass through shared memory, so that both
// sides coalesce. Blocks are 32 x 8 threads.

constexpr int SQUARE = 32;
constexpr int STEP = 8;

// matrix = scale * (L + sign L^T), where L is p with its diagonal divided by the square root of 2.
extern "C" __global__ void unpack(const double* __restrict__ p, int sign, double scale,
                                  double* __restrict__ matrix, i64 stride, int top, int left,
                                  int rows, int columns, int y0) {
    __shared__ double square[SQUARE][SQUARE + 1];
    const int down = (blockIdx.y + y0) * SQUARE, across = blockIdx.x * SQUARE, lane = threadIdx.x;
    double lower[SQUARE / STEP];
#pragma unroll
    for (int k = 0; k < SQUARE / STEP; ++k) {
        const int i = threadIdx.y + STEP * k;
        int row = left + across + i, column = top + down + lane;
        bool stored = across + i < columns && down + lane < rows && column < row;
        square[i][lane] = stored ? p[row_start(sign, row, 0) + column] : 0.0;
        row = top + down + i, column = left + across + lane;
        stored = down + i < rows && across + lane < columns && column < row_length(sign, row, 0);
        lower[k] = stored ? p[row_start(sign, row, 0) + column] : 0.0;
        if (row == column) lower[k] *= ROOT_TWO;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < SQUARE / STEP; ++k) {
        const int i = threadIdx.y + STEP * k;
        if (down + i < rows && across + lane < columns)
            matrix[(down + i) * stride + across + lane] = scale * (lower[k] + sign * square[lane][i]);
    }
}

// The transpose of `unpack`, added to p. An element and its mirror image may meet, hence atomics.
extern "C" __global__ void fold(double* p, int sign, double scale,
                                const double* __restrict__ matrix, i64 stride, int top, int left,
                                int rows, int columns, int y0) {
    __shared__ double square[SQUARE][SQUARE + 1];
    const int down = (blockIdx.y + y0) * SQUARE, across = blockIdx.x * SQUARE, lane = threadIdx.x;
#pragma unroll
    for (int k = 0; k < SQUARE / STEP; ++k) {
        const int i = threadIdx.y + STEP * k;
        if (down + i < rows && across + lane < columns)
            square[i][lane] = scale * matrix[(down + i) * stride + across + lane];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < SQUARE / STEP; ++k) {
        const int i = threadIdx.y + STEP * k;
        int row = top + down + i, column = left + across + lane;
        if (down + i < rows && across + lane < columns && column < row_length(sign, row, 0))
            add(p + row_start(sign, row, 0) + column,
                square[i][lane] * (row == column ? ROOT_TWO : 1.0));
        row = left + across + i, column = top + down + lane;
        if (across + i < columns && down + lane < rows && column < row)
            add(p + row_start(sign, row, 0) + column, sign * square[lane][i]);
    }
}
