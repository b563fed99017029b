// Shared by the kernels of cheap products; the loader puts it after common.cuh.
//
// A short number is FP16, and a pair is two in one register, the first in the low half. Stored rows
// begin at multiples of 16 numbers, which fill a sector of L2. SHORT_FORM picks the instructions:
// 90, 80 and 75 each need that compute capability.

typedef unsigned short Half;
typedef unsigned Pair;

constexpr Pair SIGNS = 0x80008000u;

__device__ __forceinline__ float widened(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

__device__ __forceinline__ Half narrowed(float value) {
    Half narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
    return narrow;
}

__device__ __forceinline__ Pair narrowed(float first, float second) {
#if SHORT_FORM >= 80
    Pair pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return narrowed(first) | (Pair)narrowed(second) << 16;
#endif
}

// The first numbers of two pairs, or with `second` the second ones.
__device__ __forceinline__ Pair paired(Pair a, Pair b, bool second) {
    return __byte_perm(a, b, second ? 0x7632 : 0x5410);
}

// An atomic addition to an aligned pair.
__device__ __forceinline__ void add(Half* target, Pair value) {
    asm volatile("red.global.add.noftz.f16x2 [%0], %1;" : : "l"(target), "r"(value));
}

// The same for one number, whose neighbour gets a zero.
__device__ __forceinline__ void add_one(Half* target, Half value) {
    const int second = (i64)target / sizeof(Half) & 1;
    add(target - second, (Pair)value << 16 * second);
}

// C (16 x 8) += A (16 x 8) B (8 x 8), by a whole warp.
//   a0 = A[g][2t, 2t + 1], a1 = A[g + 8][2t, 2t + 1], b = B[2t, 2t + 1][g], c[h] = C[g + 8h][2t, 2t + 1]
__device__ __forceinline__ void mma(Pair (&c)[2], Pair a0, Pair a1, Pair b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1]) : "r"(a0), "r"(a1), "r"(b));
}

// Two such products at once: a[0], a[1] with b0, and a[2], a[3] with b1.
__device__ __forceinline__ void mma(Pair (&c)[2], const Pair (&a)[4], Pair b0, Pair b1) {
#if SHORT_FORM >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    mma(c, a[0], a[1], b0);
    mma(c, a[2], a[3], b1);
#endif
}
