// The mixed-spin term: y[b, a] += sum of (pq|rs) <b|E'_rs|b'> <a|E'_pq|a'> x[b', a'].
//
// A block takes one item (a source row b' with up to 8 T of its links k, in one pass) and a range
// of tiles; tables/mixed.py defines both. It puts G[pq][k] = +-(pq|rs_k) in shared memory. A warp
// then takes 16 output strings a and, four labels at a time, gathers D[a][pq] = +-x[b', a'] and
// accumulates Y[a][k] += D G on the tensor cores. Strings lie along the long side of the product,
// so each value read from G feeds 16 of them and links are padded only to a multiple of 8.
//
// Where y is a triangle, its rows differ in length. Links are taken longest row first, and each
// group of 8 drops out at the tile where its rows end.

constexpr unsigned WINDOW = 0x7fff;  // columns in a window; as a column it means "no link"
constexpr int TILE = 16;
constexpr int FILL_DEPTH = 8;  // labels that a thread loads at once while filling G

struct alignas(16) OutputRow { i64 start; int length; };

// Where G[label][k] lies: links k % 8 < 4 in one plane and the rest in another. A label's stride is
// an odd multiple of 4, so that four labels that differ modulo 4 fall in different banks.
__device__ __forceinline__ int label_stride(int groups) { return 4 * (groups | 1); }

__device__ __forceinline__ int place(int groups, int labels, int label, int k) {
    return ((k >> 2 & 1) * labels + label) * label_stride(groups) + (k >> 3) * 4 + (k & 3);
}

__device__ __forceinline__ void fill(double* G, int labels, int links, const int* term_starts,
                                     const int* terms, const double* integrals, i64 stride) {
    const int T = (links + 7) / 8;
    const int units = 2 * T * ((labels + 8 * FILL_DEPTH - 1) / (8 * FILL_DEPTH));
    for (int unit = threadIdx.x / WARP; unit < units; unit += blockDim.x / WARP) {
        const int k = unit % (2 * T) * 4 + lane_t();
        const int first = unit / (2 * T) * (8 * FILL_DEPTH) + lane_g();
        double sum[FILL_DEPTH] = {};
        if (k < links) {
            for (int entry = term_starts[links - 1 - k]; entry < term_starts[links - k]; ++entry) {
                const unsigned term = terms[entry];
                const double* row = integrals + (term >> 1) * stride + first;
#pragma unroll
                for (int i = 0; i < FILL_DEPTH; ++i)
                    if (first + 8 * i < labels) sum[i] += signed_by(__ldg(row + 8 * i), term << 31);
            }
        }
#pragma unroll
        for (int i = 0; i < FILL_DEPTH; ++i)
            if (first + 8 * i < labels) G[place(T, labels, first + 8 * i, k)] = sum[i];
    }
}

template <int T>
__device__ __forceinline__ void sweep(const double* G, int stride, const OutputRow* rows,
                                      const int2* spans, const uint4* labels, const uint4* words,
                                      int& tile, int last, const double* source, double* y) {
    const int g = lane_g(), t = lane_t(), warps = blockDim.x / WARP;
    words = pinned(words + threadIdx.x % WARP);
    labels = pinned(labels + t);
    source = pinned(source);
    // The next quad's words load while this one's gathers and products run.
    int2 next = __ldg(spans + tile);
    uint4 next_words = __ldg(words + (i64)next.x * WARP), next_labels = __ldg(labels + (i64)next.x * 4);
    for (; tile < last; tile += warps) {
        int quad = next.x, steps = next.y;
        if (tile + warps < last) next = __ldg(spans + tile + warps);
        const bool linked = steps > 0;
        double sums[T][4] = {};
        do {
            const unsigned word[4] = {next_words.x, next_words.y, next_words.z, next_words.w};
            const unsigned label[4] = {next_labels.x, next_labels.y, next_labels.z, next_labels.w};
            double top[4], bottom[4];
#pragma unroll
            for (int s = 0; s < 4; ++s) {
                const double* window = pinned(source + (i64)(label[s] >> 16) * WINDOW);
                const unsigned a0 = word[s] & WINDOW, a1 = word[s] >> 16 & WINDOW;
                top[s] = a0 != WINDOW ? __ldg(window + a0) : 0.0;
                bottom[s] = a1 != WINDOW ? __ldg(window + a1) : 0.0;
            }
            quad = steps > 4 ? quad + 1 : next.x;
            next_words = __ldg(words + (i64)quad * WARP);
            next_labels = __ldg(labels + (i64)quad * 4);
#pragma unroll
            for (int s = 0; s < 4; ++s) {
                if (s < steps) {
                    const double d0 = signed_by(top[s], word[s] << 16);
                    const double d1 = signed_by(bottom[s], word[s]);
                    const double* row = G + (label[s] & 0xffff) * stride;
#pragma unroll
                    for (int j = 0; j < T; ++j) mma(sums[j], d0, d1, row[4 * j]);
                }
            }
            steps -= 4;
        } while (steps > 0);
        if (!linked) continue;
        const int column = tile * TILE + g;
        double* out = pinned(y + column);
#pragma unroll
        for (int j = 0; j < T; ++j) {
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const OutputRow row = rows[8 * j + 2 * t + e];
                add_if(column < row.length, out + row.start, sums[j][e]);
                add_if(column + 8 < row.length, out + row.start + 8, sums[j][2 + e]);
            }
        }
    }
}

// The loader sets MIXED_LINKS and MIXED_THREADS: more links an item take more registers a thread.
extern "C" __global__ void __launch_bounds__(MIXED_THREADS, 1)
mixed(const int4* items, const int* link_rows, const int* term_starts, const int* terms,
      const int2* passes, const double* integrals, i64 integral_stride, const int2* spans,
      const uint4* labels, const uint4* words, int tiles_per_block, const double* x, i64 x_stride,
      double* y, i64 y_stride, int columns, int sign, int y0) {
    extern __shared__ double G[];
    __shared__ OutputRow rows[MIXED_LINKS];
    const int4 item = items[blockIdx.x];  // source row, pass, first link, links
    const int2 pass = passes[item.y];     // first column of the integrals, labels
    const int tiles = (columns + TILE - 1) / TILE, first = (blockIdx.y + y0) * tiles_per_block;
    link_rows += item.z + item.w - 1;
    if (first * TILE >= row_length(sign, *link_rows, columns)) return;
    if (threadIdx.x < MIXED_LINKS) {
        const int k = threadIdx.x, row = k < item.w ? link_rows[-k] : 0;
        rows[k] = {row_start(sign, row, y_stride), k < item.w ? row_length(sign, row, columns) : 0};
    }
    fill(G, pass.y, item.w, term_starts + item.z, terms, integrals + pass.x, integral_stride);
    __syncthreads();
    const int groups = (item.w + 7) / 8;
    int tile = first + threadIdx.x / WARP;
    for (int live = groups; live > 0; --live) {
        const int last = min((rows[8 * live - 8].length + TILE - 1) / TILE, first + tiles_per_block);
        if (tile >= last) continue;
        with_count<MIXED_LINKS / 8>(live, [&](auto count) {
            sweep<decltype(count)::value>(G + place(groups, pass.y, 0, lane_g()), label_stride(groups),
                                          rows, spans + (i64)item.y * tiles, labels, words, tile,
                                          last, x + item.x * x_stride, y);
        });
    }
}
