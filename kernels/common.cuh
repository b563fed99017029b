// Shared by all kernels; the loader puts this file in front of each.
//
// A dense matrix is row-major with a 64-bit row stride. A stored vector is given by `starts` and
// `lengths`: row r is the first lengths[r] columns of its block, from element starts[r] on, and
// lengths never fall within a block. A kernel whose last argument is `y0` may be launched several
// times, since a grid's second dimension ends at 65,535.

typedef long long i64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Lane 4g + t of a warp. All fragments below are described in terms of g and t.
__device__ __forceinline__ int lane_g() { return (threadIdx.x % WARP) >> 2; }
__device__ __forceinline__ int lane_t() { return threadIdx.x & 3; }

// C (16 x 8) += A (16 x 4) B (4 x 8), by a whole warp.
//   a0 = A[g][t], a1 = A[g + 8][t], b = B[t][g], c[2h + e] = C[g + 8h][2t + e]
// MMA_FORM picks the instruction: 90 needs sm_90, 80 needs sm_80, and 0 runs on any card.
__device__ __forceinline__ void mma(double (&c)[4], double a0, double a1, double b) {
#if MMA_FORM == 90
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
        " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a0), "d"(a1), "d"(b));
#elif MMA_FORM == 80
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[0]), "+d"(c[1]) : "d"(a0), "d"(b));
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[2]), "+d"(c[3]) : "d"(a1), "d"(b));
#else
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
        const double top = __shfl_sync(ALL_LANES, a0, 4 * lane_g() + k);
        const double bottom = __shfl_sync(ALL_LANES, a1, 4 * lane_g() + k);
        const double left = __shfl_sync(ALL_LANES, b, 8 * lane_t() + k);
        const double right = __shfl_sync(ALL_LANES, b, 8 * lane_t() + 4 + k);
        c[0] = fma(top, left, c[0]);
        c[1] = fma(top, right, c[1]);
        c[2] = fma(bottom, left, c[2]);
        c[3] = fma(bottom, right, c[3]);
    }
#endif
}

// Two such products at once: a[0], a[1] with b.x, and a[2], a[3] with b.y.
__device__ __forceinline__ void mma(double (&c)[4], const double (&a)[4], double2 b) {
#if MMA_FORM == 90
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b.x), "d"(b.y));
#else
    mma(c, a[0], a[1], b.x);
    mma(c, a[2], a[3], b.y);
#endif
}

// -value where bit 31 of `bits` is set; an integer operation, which leaves the FP64 units free.
__device__ __forceinline__ double signed_by(double value, unsigned bits) {
    return __hiloint2double(__double2hiint(value) ^ (bits & 0x80000000u), __double2loint(value));
}

// An atomic addition that names global memory, which the compiler cannot tell of a pinned pointer.
__device__ __forceinline__ void add(double* target, double value) {
    asm volatile("red.global.add.f64 [%0], %1;" : : "l"(target), "d"(value));
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ double load_shared(unsigned address) {
    double value;
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(value) : "r"(address));
    return value;
}

__device__ __forceinline__ double2 load_shared_pair(unsigned address) {
    double2 pair;
    asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];" : "=d"(pair.x), "=d"(pair.y) : "r"(address));
    return pair;
}

// Copies from global to shared memory that run in the background from sm_80 on. A pair must be
// aligned to 16 bytes. After the wait, all but the last PENDING committed groups have arrived.
__device__ __forceinline__ void copy_one(unsigned to, const double* from) {
#if MMA_FORM
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(to), "l"(from) : "memory");
#else
    asm volatile("st.shared.f64 [%0], %1;" : : "r"(to), "d"(__ldg(from)) : "memory");
#endif
}
__device__ __forceinline__ void copy_two(unsigned to, const double* from) {
#if MMA_FORM
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
#else
    const double2 pair = __ldg((const double2*)from);
    asm volatile("st.shared.v2.f64 [%0], {%1, %2};" : : "r"(to), "d"(pair.x), "d"(pair.y) : "memory");
#endif
}
__device__ __forceinline__ void commit_copies() {
#if MMA_FORM
    asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}
template <int PENDING> __device__ __forceinline__ void wait_for_copies() {
#if MMA_FORM
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// Keeps a pointer in registers, where the compiler would work it out again at every use.
template <class T> __device__ __forceinline__ T* pinned(T* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

__device__ __forceinline__ unsigned pinned(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}

__device__ __forceinline__ double warp_sum(double value) {
    for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Compile-time counts from run-time ones: calls body(Count<n>()) for 1 <= n <= MOST.
template <int N> struct Count { static constexpr int value = N; };

template <int MOST, class Body>
__device__ __forceinline__ void with_count(int n, Body body) {
    if constexpr (MOST > 1) {
        if (n < MOST) return with_count<MOST - 1>(n, body);
    }
    body(Count<MOST>());
}
