// The mixed-spin term: y[b, a] += sum of (pq|rs) <b|E'_rs|b'> <a|E'_pq|a'> x[b', a'].
//
// A block takes one item (a source row b' with up to 8 T of its links k, in one pass) and a range
// of tiles; tables/mixed.py defines both. It puts G[pq][k] = +-(pq|rs_k) in shared memory. A warp
// then takes a run of tiles. For the 16 output strings a of each it gathers D[a][pq] = +-x[b', a'],
// four labels at a time, and accumulates Y[a][k] += D G on the tensor cores. Strings lie along the
// long side of the product, so each value read from G feeds 16 of them and links are padded only to
// a multiple of 8.
//
// Where y is a triangle, its rows differ in length. Links are taken longest row first, and each
// group of 8 drops out at the tile where its rows end.

constexpr unsigned WINDOW = 0x7fff;  // columns in a window; as a column it means "no link"
constexpr int TILE = 16;
constexpr int FILL_DEPTH = 16;  // labels that a thread loads at once while filling G

struct alignas(16) Link { double* row; int length; unsigned term; };  // its output, and first term

// In one load, where the compiler would take two.
__device__ __forceinline__ Link load_link(const Link* link) {
    Link out;
    asm volatile("{ .reg .b64 t; ld.shared.v2.b64 {%0, t}, [%3]; mov.b64 {%1, %2}, t; }"
                 : "=l"(out.row), "=r"(out.length), "=r"(out.term) : "r"(shared_address(link)));
    return out;
}

struct Quads {
    const int2* ends;  // the quad's tile, and the steps from its start to the end of that
    const uint4 *labels, *words;
};

// Where G[label][k] lies: links k % 8 < 4 in one plane and the rest in another. A label's stride is
// an odd multiple of 4, so that four labels that differ modulo 4 fall in different banks.
__device__ __forceinline__ int label_stride(int groups) { return 4 * (groups | 1); }

__device__ __forceinline__ int place(int groups, int labels, int label, int k) {
    return ((k >> 2 & 1) * labels + label) * label_stride(groups) + (k >> 3) * 4 + (k & 3);
}

// Only the row's link to itself, number `own` or none, has more terms than one.
__device__ __forceinline__ void fill(double* G, int labels, int count, const Link* links, int own,
                                     const int* own_terms, int terms, const double* integrals,
                                     i64 stride) {
    const int T = (count + 7) / 8;
    for (int label = blockDim.x - 1 - threadIdx.x; own >= 0 && label < labels; label += blockDim.x) {
        double sum = 0.0;
#pragma unroll 4
        for (int i = 0; i < terms; ++i) {
            const unsigned term = __ldg(own_terms + i);
            sum += signed_by(__ldg(integrals + (term >> 1) * stride + label), term << 31);
        }
        G[place(T, labels, label, own)] = sum;
    }
    const int units = 2 * T * ((labels + 8 * FILL_DEPTH - 1) / (8 * FILL_DEPTH));
    for (int unit = threadIdx.x / WARP; unit < units; unit += blockDim.x / WARP) {
        const int k = unit % (2 * T) * 4 + lane_t();
        const int first = unit / (2 * T) * (8 * FILL_DEPTH) + lane_g();
        const unsigned term = links[k].term;
        const double* row = integrals + (term >> 1) * stride + first;
        double value[FILL_DEPTH];
#pragma unroll
        for (int i = 0; i < FILL_DEPTH; ++i)
            value[i] = k < count && first + 8 * i < labels ? __ldg(row + 8 * i) : 0.0;
#pragma unroll
        for (int i = 0; i < FILL_DEPTH; ++i)
            if (k != own && first + 8 * i < labels)
                G[place(T, labels, first + 8 * i, k)] = signed_by(value[i], term << 31);
    }
}

struct Quad {
    uint4 words, labels;
    int2 end;

    __device__ __forceinline__ Quad(const Quads& quads, int quad)
        : words(__ldg(quads.words + (i64)quad * WARP)), labels(__ldg(quads.labels + (i64)quad * 4)),
          end(__ldg(quads.ends + quad)) {}
};

// The quads [quad, stop), which are whole tiles. G is this lane's address in shared memory.
template <int T>
__device__ __forceinline__ void sweep(unsigned G, unsigned stride, const Link* links,
                                      const Quads& quads, int quad, int stop, const double* source) {
    Quad next(quads, quad);  // loads while this one's gathers and products run
#pragma unroll 1
    while (quad < stop) {
        double sums[T][4] = {};
        int2 end;
#pragma unroll 1
        do {
            const unsigned word[4] = {next.words.x, next.words.y, next.words.z, next.words.w};
            const unsigned label[4] = {next.labels.x, next.labels.y, next.labels.z, next.labels.w};
            double top[4], bottom[4];
            unsigned rest[4];  // the label and the two signs, in one register
#pragma unroll
            for (int s = 0; s < 4; ++s) {
                const double* window = pinned(source + (i64)(label[s] >> 16) * WINDOW);
                const unsigned a0 = word[s] & WINDOW, a1 = word[s] >> 16 & WINDOW;
                top[s] = a0 != WINDOW ? __ldg(window + a0) : 0.0;
                bottom[s] = a1 != WINDOW ? __ldg(window + a1) : 0.0;
                rest[s] = (word[s] & 0x80008000u) | (label[s] & ~0x80008000u);
            }
            end = next.end;
            next = Quad(quads, ++quad);
#pragma unroll
            for (int s = 0; s < 4; ++s) {
                top[s] = signed_by(top[s], rest[s] << 16);
                bottom[s] = signed_by(bottom[s], rest[s]);
                rest[s] = G + (rest[s] & WINDOW) * stride;
            }
#pragma unroll
            for (int s = 0; s < 4; ++s) {
                if (s == 0 || s < end.y) {
#pragma unroll
                    for (int j = 0; j < T; ++j)
                        mma(sums[j], top[s], bottom[s], load_shared(rest[s] + 32 * j));
                }
            }
        } while (end.y > 4);
        const int column = end.x * TILE + lane_g();
#pragma unroll
        for (int j = 0; j < T; ++j) {
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const Link link = load_link(links + 8 * j + 2 * lane_t() + e);
                if (column < link.length) {
                    add(link.row + column, sums[j][e]);
                    if (column + 8 < link.length) add(link.row + column + 8, sums[j][2 + e]);
                }
            }
        }
    }
}

// The first tile boundary from `part` warps' share of the quads [start, stop) on.
__device__ __forceinline__ int cut(const Quads& quads, int start, int stop, int part) {
    const int quad = start + (unsigned)(stop - start) * part / (blockDim.x / WARP);
    return quad > start ? quad - 1 + (__ldg(quads.ends + quad - 1).y + 3) / 4 : quad;
}

// The loader sets MIXED_LINKS and MIXED_THREADS: more links an item take more registers a thread.
extern "C" __global__ void __launch_bounds__(MIXED_THREADS, 1)
mixed(const int4* items, const int* link_rows, const int* term_starts, const int* terms,
      const int2* passes, const double* integrals, i64 integral_stride, const int2* spans,
      const uint4* labels, const uint4* words, const int2* ends, int tiles_per_block,
      const double* x, i64 x_stride, double* y, i64 y_stride, int columns, int sign, int y0) {
    extern __shared__ double G[];
    __shared__ Link links[MIXED_LINKS];
    __shared__ int own[3];                // the link, its first term, its terms
    const int4 item = items[blockIdx.x];  // source row, pass, first link, links
    const int2 pass = passes[item.y];     // first column of the integrals, labels
    const int tiles = (columns + TILE - 1) / TILE, first = (blockIdx.y + y0) * tiles_per_block;
    const int last = item.z + item.w - 1, k = threadIdx.x;
    if (sign && first * TILE >= row_length(sign, link_rows[last], columns)) return;
    int start = 0, count = 0;
    if (k < item.w) {
        const int row = link_rows[last - k];
        start = term_starts[last - k], count = term_starts[last - k + 1] - start;
        links[k] = {y + row_start(sign, row, y_stride), row_length(sign, row, columns), (unsigned)terms[start]};
    } else if (k < MIXED_LINKS) {
        links[k] = {};
    }
    if (count > 1) own[0] = k, own[1] = start, own[2] = count;
    const bool any = __syncthreads_or(count > 1);
    fill(G, pass.y, item.w, links, any ? own[0] : -1, terms + (any ? own[1] : 0), own[2],
         integrals + pass.x, integral_stride);
    __syncthreads();
    const int groups = (item.w + 7) / 8, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const unsigned mine = pinned(shared_address(G + place(groups, pass.y, 0, lane_g())));
    const Quads quads{ends, pinned(labels + lane_t()), pinned(words + threadIdx.x % WARP)};
    const double* source = pinned(x + item.x * x_stride);
    spans += (i64)item.y * tiles;
    for (int live = groups, tile = first; live > 0; --live) {
        const int end = min((links[8 * live - 8].length + TILE - 1) / TILE, first + tiles_per_block);
        if (tile >= end) continue;
        const int2 final = __ldg(spans + end - 1);
        const int low = __ldg(spans + tile).x, high = final.x + (final.y + 3) / 4;
        const int from = cut(quads, low, high, warp), to = cut(quads, low, high, warp + 1);
        tile = end;
        if (from == to) continue;
        with_count<MIXED_LINKS / 8>(live, [&](auto count) {
            sweep<decltype(count)::value>(mine, 8 * label_stride(groups), links, quads, from, to, source);
        });
    }
}
