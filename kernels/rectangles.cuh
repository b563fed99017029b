// The table of tables/moves.py, which the loader puts in front of both kernels that move rectangles.

// The k-th string of an axis lies in run (k + skip) >> shift.
struct Axis { i64 size, skip, shift; };
struct Numbering { i64 first, gap; };  // gives it the number first + k + run * gap
// With a row stride of 0, row r begins at starts[offset + r].
struct Side { Numbering rows, columns; i64 offset, row_stride, column_stride; };
struct Rectangle {
    i64 first_square;
    Axis rows, columns;
    Numbering row_strings, column_strings;
    i64 reach;  // only elements with column string - row string < reach are moved
    Side source, target;
};

__device__ __forceinline__ int number(const Axis& axis, const Numbering& numbering, int k) {
    return (int)numbering.first + k + ((k + (int)axis.skip) >> (int)axis.shift) * (int)numbering.gap;
}

// The rectangle to which this block's square belongs.
__device__ __forceinline__ int find_rectangle(const Rectangle* rectangles, int count) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (rectangles[middle].first_square <= blockIdx.x) low = middle;
        else high = middle;
    }
    return low;
}
