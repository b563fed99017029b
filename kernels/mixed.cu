// The mixed-spin term: y[b, a] += sum of (pq|rs) <b|E'_rs|b'> <a|E'_pq|a'> x[b', a'].
//
// A block takes one item (a source row b' with up to 8 T of its links k, in one pass) and a range
// of tiles; tables/mixed.py defines both. It puts G[pq][k] = +-(pq|rs_k) in shared memory. A warp
// then takes a run of tiles. For the 16 output strings a of each it gathers D[a][pq] = +-x[b', a'],
// four labels at a time, and accumulates Y[a][k] += D G on the tensor cores. Strings lie along the
// long side of the product, so each value read from G feeds 16 of them and links are padded only to
// a multiple of 8.
//
// x holds rows of one symmetry block. A pass is of one symmetry class, so all of an item's outputs
// lie in one block of y, whose rows may differ in length. Links are taken longest row first, and
// each group of 8 drops out at the tile where its rows end.
//
// An FP64 tensor-core instruction holds up the other instructions of its scheduler, so their times
// add. The loops are written for the fewest instructions. What bounds the kernel is the rate of
// atomic additions in L2, so more speed needs less work and not more overlap: keeping the source
// row in shared memory, buffering the gathers twice, staging or aligning the additions, longer MMA
// shapes, cache hints, all passes of a row in one block and other orders of the rows all gain a few
// percent at most. Regrouping the strings into fuller tiles gains up to 10%, before the passes that
// would restore their order.

constexpr unsigned WINDOW = 0x7fff;  // source columns that a word can name
constexpr int TILE = 16;
constexpr bool TENSOR_CORES = MMA_FORM;  // without them, special cases only slow the compiler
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

// The quad that is next; it loads while the gathers and products of the one before run.
struct Cursor {
    const Quads& quads;
    int quad;
    uint4 words, labels;

    __device__ __forceinline__ void load() {
        words = load_now(quads.words + (i64)quad * WARP);
        labels = load_now(quads.labels + (i64)quad * 4);
    }

    // The compiler would move a plain load down to its first use.
    static __device__ __forceinline__ uint4 load_now(const uint4* from) {
        uint4 v;
        asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
        return v;
    }
};

// The amplitude that the low half of `word` names, without its sign, or zero.
__device__ __forceinline__ double gather(const double* window, unsigned word) {
    double value;
    asm volatile("{ .reg .pred p; .reg .b64 a; setp.ne.u32 p, %2, 0; mad.wide.u32 a, %2, 4, %1;"
                 " mov.f64 %0, 0d0000000000000000; @p ld.global.nc.f64 %0, [a + -8]; }"
                 : "=d"(value) : "l"(window), "r"(word & 0xfffe));
    return value;
}

// The first STEPS steps of the next quad, of which `steps` or all are real. G is this lane's
// address in shared memory.
template <int STEPS, int T>
__device__ __forceinline__ void multiply(double (&sums)[T][4], int steps, Cursor& next, unsigned G,
                                         unsigned stride, const double* source) {
    const uint4 w = next.words;
    const unsigned word[8] = {w.x, w.x >> 16, w.y, w.y >> 16, w.z, w.z >> 16, w.w, w.w >> 16};
    const unsigned label[4] = {next.labels.x, next.labels.y, next.labels.z, next.labels.w};
    double d[2 * STEPS];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i)
        d[i] = gather(MIXED_WINDOWS ? source + (label[i / 2] >> 16) * WINDOW : source, word[i]);
    ++next.quad;
    next.load();  // before anything waits for the gathers, or the two waits would add
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i)  // the shift and the sum make one instruction
        d[i] = __hiloint2double(__double2hiint(d[i]) + (word[i] << 31), __double2loint(d[i]));
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
        if (!TENSOR_CORES && s >= steps) break;
        const unsigned at = G + (MIXED_WINDOWS ? label[s] & 0xffff : label[s]) * stride;
#pragma unroll
        for (int j = 0; j < T; ++j) mma(sums[j], d[2 * s], d[2 * s + 1], load_shared(at + 32 * j));
    }
}

// Adds a tile of 8 links; unless WHOLE, their rows may end in it or before it.
template <bool WHOLE>
__device__ __forceinline__ void put(const double (&sums)[4], const Link* links, int column) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
        const Link link = load_link(links + 2 * lane_t() + e);
        double* out = link.row + (unsigned)column;
        if (WHOLE || column < link.length) {
            add(out, sums[e]);
            if (WHOLE || column + 8 < link.length) add(out + 8, sums[2 + e]);
        }
    }
}

// The quads [quad, stop), which are whole tiles.
template <int T>
__device__ __forceinline__ void sweep(unsigned G, unsigned stride, const Link* links,
                                      const Quads& quads, int quad, int stop, const double* source) {
    Cursor next{quads, quad};
    next.load();
    int2 end = __ldg(quads.ends + quad);
    const int g = pinned((unsigned)lane_g()), whole = links[8 * T - 8].length / TILE;
#pragma unroll 1
    while (next.quad < stop) {
        double sums[T][4] = {};
        const int tile = end.x, column = tile * TILE + g;
        int steps = end.y;
        end = __ldg(quads.ends + next.quad + (steps + 3) / 4);
#pragma unroll 1
        for (; steps > (TENSOR_CORES ? 2 : 0); steps -= 4) multiply<4>(sums, steps, next, G, stride, source);
        if (TENSOR_CORES && steps > 0) multiply<2>(sums, steps, next, G, stride, source);
        if (TENSOR_CORES && tile < whole) {
#pragma unroll
            for (int j = 0; j < T - 1; ++j) put<true>(sums[j], links + 8 * j, column);
        } else {
#pragma unroll
            for (int j = 0; j < T - 1; ++j) put<false>(sums[j], links + 8 * j, column);
        }
        put<false>(sums[T - 1], links + 8 * T - 8, column);
    }
}

// The first tile boundary from `part` warps' share of the quads [start, stop) on.
__device__ __forceinline__ int cut(const Quads& quads, int start, int stop, int part) {
    const int quad = start + (unsigned)(stop - start) * part / (blockDim.x / WARP);
    return quad > start ? quad - 1 + (__ldg(quads.ends + quad - 1).y + 3) / 4 : quad;
}

// The loader sets MIXED_LINKS and MIXED_THREADS: more links an item take more registers a thread.
// MIXED_WINDOWS says whether x has more columns than one window.
extern "C" __global__ void __launch_bounds__(MIXED_THREADS, 1)
mixed(const int4* items, const int* link_rows, const int* term_starts, const int* terms,
      const int2* passes, const double* integrals, i64 integral_stride, const int2* spans,
      const uint4* labels, const uint4* words, const int2* ends, int tiles,
      int tiles_per_block, const double* x, i64 x_stride, double* y, const i64* starts,
      const int* lengths, int y0) {
    extern __shared__ double G[];
    __shared__ Link links[MIXED_LINKS];
    __shared__ int own[3];                // the link, its first term, its terms
    const int4 item = items[blockIdx.x];  // source row, pass, first link, links
    const int2 pass = passes[item.y];     // first column of the integrals, labels
    const int first = (blockIdx.y + y0) * tiles_per_block;
    const int last = item.z + item.w - 1, k = threadIdx.x;
    int start = 0, count = 0;
    if (k < item.w) {
        const int row = link_rows[last - k];
        start = term_starts[last - k], count = term_starts[last - k + 1] - start;
        links[k] = {y + starts[row], lengths[row], (unsigned)terms[start]};
    } else if (k < MIXED_LINKS) {
        links[k] = {};
    }
    if (count > 1) own[0] = k, own[1] = start, own[2] = count;
    const bool any = __syncthreads_or(count > 1);
    if (first * TILE >= links[0].length) return;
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
