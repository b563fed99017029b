// The part of S^2 that is not constant: y += scale * sum over pq of E^alpha_qp E^beta_pq x.
//
// A block takes one source row's beta links (tables/observables.py). Each link meets only the
// alpha links with the opposite label, which a warp reads as one list in column order.
extern "C" __global__ void spin_flips(const int* heads, const int2* row_links, const int* starts,
                                      const int2* column_links, double scale, const double* x,
                                      i64 x_stride, double* y, i64 y_stride) {
    const int* head = heads + 3 * blockIdx.x;  // source row, first link, links
    x += head[0] * x_stride;
    for (int k = threadIdx.x / WARP; k < head[2]; k += blockDim.x / WARP) {
        const int2 beta = row_links[head[1] + k];
        const int last = starts[(beta.y >> 1) + 1];
        double* out = y + beta.x * y_stride;
#pragma unroll 4
        for (int e = starts[beta.y >> 1] + threadIdx.x % WARP; e < last; e += WARP) {
            const int2 alpha = __ldg(column_links + e);
            atomicAdd(out + alpha.x, signed_by(scale * __ldg(x + (alpha.y >> 1)), (alpha.y ^ beta.y) << 31));
        }
    }
}
