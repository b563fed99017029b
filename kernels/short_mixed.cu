// The mixed-spin term of a cheap product; mixed.cu has the FP64 form and its words.
//
// What costs most in FP64 beside the additions is gathering the amplitudes. Here ROWS source rows
// are first interleaved, so one table word and one gather serve them all. A block takes such a bundle
// of rows with up to 8 GROUPS links of each, in one pass, and a range of tiles; tables/short_mixed.py
// defines both. One instruction multiplies a tile's next 16 labels for 8 links. Its rows g and g + 8
// are the strings 2g and 2g + 1, so that a lane adds two neighbours at once.

constexpr int ROWS = SHORT_ROWS, GROUPS = SHORT_GROUPS;
constexpr int SLOTS = 8 * ROWS * GROUPS;  // slot (j ROWS + r) 8 + k is link 8j + k of row r
constexpr int TILE = 16;
constexpr int WINDOW = 0x8000;  // places that a word can name; the first holds zeros
constexpr int LABEL_BITS = 12;  // of a quad's entries; then whether it ends its tile, and the tile

struct alignas(2 * ROWS) Bundle { Pair rows[ROWS / 2]; };  // one column of its rows
struct Head { int bundle, pass, last[ROWS], count[ROWS]; };  // each row's last link, and its links
struct Output { unsigned first; int tiles; };  // where a link's row begins and ends, in tiles

// out[bundle][place] = that column of the bundle's rows.
extern "C" __global__ void interleave(const Half* x, i64 x_stride, int rows, int columns,
                                      Bundle* out, int places, int y0) {
    const int place = blockIdx.x * blockDim.x + threadIdx.x, bundle = blockIdx.y + y0;
    if (place >= places) return;
    const int column = place - place / WINDOW - 1;
    Bundle values = {};
    if (place % WINDOW && column < columns) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const i64 row = bundle * ROWS + r;
            if (row < rows) values.rows[r / 2] |= (Pair)__ldg(x + row * x_stride + column) << r % 2 * 16;
        }
    }
    out[(i64)bundle * places + place] = values;
}

// G[label][slot] = +-(pq|rs) for the first term of each slot. A lane takes two slots and four labels.
__device__ __forceinline__ void fill(Half* G, int pitch, int labels, int slots, const int* terms,
                                     const Half* integrals, i64 stride) {
    constexpr int DEPTH = 4;
    const int across = slots / 16, units = across * ((labels + 16 * DEPTH - 1) / (16 * DEPTH));
    for (int unit = threadIdx.x / WARP; unit < units; unit += blockDim.x / WARP) {
        const int slot = unit % across * 16 + 2 * lane_g();
        const int first = unit / across * (16 * DEPTH) + 4 * lane_t();
        const int term[2] = {terms[slot], terms[slot + 1]};
        const Pair signs = (term[0] & 1) << 15 | term[1] << 31;
        uint2 value[DEPTH][2];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const Half* from = integrals + (term[e] >> 1) * stride + first + 16 * i;
                value[i][e] = first + 16 * i < labels ? __ldg((const uint2*)from) : uint2{};
            }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            if (first + 16 * i >= labels) break;
#pragma unroll
            for (int l = 0; l < 4; ++l) {
                const Pair a = l < 2 ? value[i][0].x : value[i][0].y;
                const Pair b = l < 2 ? value[i][1].x : value[i][1].y;
                *(Pair*)(G + (first + 16 * i + l) * pitch + slot) = paired(a, b, l % 2) ^ signs;
            }
        }
    }
}

// The same for a row's link to itself, which has several terms. `own` is its slot, first term, terms.
__device__ __forceinline__ void fill_own(Half* G, int pitch, int labels, int3 own, const int* terms,
                                         const Half* integrals, i64 stride) {
    for (int label = threadIdx.x; label < labels; label += blockDim.x) {
        float sum = 0.0f;
#pragma unroll 4
        for (int i = 0; i < own.z; ++i) {
            const int term = __ldg(terms + own.y + i);
            sum += widened(__ldg(integrals + (term >> 1) * stride + label) ^ term << 15);
        }
        G[label * pitch + own.x] = narrowed(sum);
    }
}

struct Quads { const unsigned* entries; const uint4* words; const uint2* windows; };  // this lane's

// The quad that is next; it loads while the gathers and products of the one before run.
struct Cursor {
    const Quads& quads;
    int quad;
    unsigned entry;
    uint4 words;
    uint2 windows;

    // The compiler would move a plain load down to its first use.
    __device__ __forceinline__ void load() {
        asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(quads.words + (i64)quad * WARP));
        asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(entry) : "l"(quads.entries + (i64)quad * 16));
        if (SHORT_WINDOWS) windows = __ldg(quads.windows + (i64)quad * 4);
    }
};

__device__ __forceinline__ Bundle gather(const Bundle* source, unsigned place, unsigned window) {
    if (SHORT_WINDOWS) place += window * WINDOW;
    Bundle values = {};
    if (!place) return values;
    if constexpr (ROWS == 2) *(unsigned*)&values = __ldg((const unsigned*)(source + place));
    if constexpr (ROWS == 4) *(uint2*)&values = __ldg((const uint2*)(source + place));
    if constexpr (ROWS == 8) *(uint4*)&values = __ldg((const uint4*)(source + place));
    return values;
}

// The next quad, for the first `live` groups of links. G is this lane's address in shared memory.
__device__ __forceinline__ void multiply(Pair (&sums)[GROUPS][ROWS][2], int live, Cursor& next,
                                         unsigned G, unsigned pitch_bytes, const Bundle* source) {
    const unsigned word[4] = {next.words.x, next.words.y, next.words.z, next.words.w};
    const unsigned at = G + next.entry % (1 << LABEL_BITS) * pitch_bytes;
    Bundle d[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const unsigned places = word[i] & ~SIGNS, windows = i < 2 ? next.windows.x : next.windows.y;
        d[i][0] = gather(source, places & 0xffff, windows & 0xffff);
        d[i][1] = gather(source, places >> 16, windows >> 16);
    }
    ++next.quad;
    next.load();
    Pair a[ROWS][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
            a[r][i] = paired(d[i][0].rows[r / 2], d[i][1].rows[r / 2], r % 2) ^ (word[i] & SIGNS);
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
        if (j && j >= live) break;
#pragma unroll
        for (int r = 0; r < ROWS; r += 2) {
            Pair b[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                         : "r"(at + 16 * (j * ROWS + r)));
            mma(sums[j][r], a[r], b[0], b[1]);
            mma(sums[j][r + 1], a[r + 1], b[2], b[3]);
        }
    }
}

// Adds a finished tile to the rows that reach it, and clears the sums. y is this lane's address.
__device__ __forceinline__ void put(Pair (&sums)[GROUPS][ROWS][2], int live, const Output* outputs,
                                    int tile, Half* y) {
    y += tile * TILE;
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
        if (j && j >= live) break;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const uint4 two = *(const uint4*)(outputs + 8 * (j * ROWS + r));
            Pair (&c)[2] = sums[j][r];
            if (tile < (int)two.y) add(y + (i64)two.x * TILE, paired(c[0], c[1], false));
            if (tile < (int)two.w) add(y + (i64)two.z * TILE, paired(c[0], c[1], true));
            c[0] = c[1] = 0;
        }
    }
}

// The first tile boundary from `part` warps' share of the quads [start, stop) on.
__device__ __forceinline__ int cut(const unsigned* entries, const int* firsts, int start, int stop,
                                   int part) {
    const int quad = start + (i64)(stop - start) * part / (blockDim.x / WARP);
    if (quad == start) return quad;
    return __ldg(firsts + (__ldg(entries + (i64)(quad - 1) * 16) >> (LABEL_BITS + 1)) + 1);
}

// The loader sets the macros. SHORT_WINDOWS says whether x has more columns than one window.
extern "C" __global__ void __launch_bounds__(SHORT_THREADS, 1)
short_mixed(const Head* heads, const int* link_rows, const int* term_starts, const int* terms,
            const int2* passes, const Half* integrals, i64 integral_stride, const int* firsts,
            const unsigned* entries, const uint4* words, const uint2* windows, int tiles,
            int tiles_per_block, const Bundle* bundles, int first_bundle, int places, Half* y,
            const i64* starts, const int* lengths, int y0) {
    extern __shared__ __align__(16) Half G[];
    __shared__ __align__(16) Output outputs[SLOTS];
    __shared__ int first_terms[SLOTS], reach[GROUPS];
    __shared__ int3 own[ROWS];
    const Head& head = heads[blockIdx.x];
    const int2 pass = passes[head.pass];  // first column of the integrals, labels
    const int first = (blockIdx.y + y0) * tiles_per_block;
    if (threadIdx.x < ROWS) own[threadIdx.x].z = 0;
    if (threadIdx.x < GROUPS) reach[threadIdx.x] = 0;
    __syncthreads();
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
        const int r = slot / 8 % ROWS, j = slot / (8 * ROWS), k = 8 * j + slot % 8;
        Output output = {};
        int term = 0;
        if (k < head.count[r]) {  // from the last link, whose row is the longest
            const int link = head.last[r] - k, row = link_rows[link];
            const int start = term_starts[link], count = term_starts[link + 1] - start;
            output = {(unsigned)(starts[row] / TILE), (lengths[row] + TILE - 1) / TILE};
            term = terms[start];
            if (count > 1) own[r] = {slot, start, count};
            if (k % 8 == 0) atomicMax(reach + j, output.tiles);
        }
        outputs[slot] = output, first_terms[slot] = term;
    }
    __syncthreads();
    if (first >= reach[0]) return;
    const int lane = threadIdx.x % WARP, my_reach = lane < GROUPS ? reach[lane] : 0;
    const auto groups_at = [&](int tile) { return __popc(__ballot_sync(ALL_LANES, tile < my_reach)); };
    // An odd multiple of 16 bytes, so that labels that differ modulo 8 fall in different banks.
    const int slots = 8 * ROWS * groups_at(first), pitch = slots + 8;
    integrals += pass.x;
    fill(G, pitch, pass.y, slots, first_terms, integrals, integral_stride);
    __syncthreads();
    for (int r = 0; r < ROWS; ++r)
        if (own[r].z && own[r].x < slots) fill_own(G, pitch, pass.y, own[r], terms, integrals, integral_stride);
    __syncthreads();

    firsts += (i64)head.pass * tiles;
    const int low = __ldg(firsts + first), high = __ldg(firsts + min(first + tiles_per_block, reach[0]));
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int stop = cut(entries, firsts, low, high, warp + 1);
    const Quads quads{pinned(entries + lane % 16), pinned(words + lane), windows + lane_t()};
    const Bundle* source = pinned(bundles + (i64)(head.bundle - first_bundle) * places);
    const unsigned mine = pinned(shared_address(G) + lane / 16 * 16);
    y = pinned(y + 2 * lane_g());
    Cursor next{quads, cut(entries, firsts, low, high, warp)};
    next.load();
    Pair sums[GROUPS][ROWS][2] = {};
#pragma unroll 1
    while (next.quad < stop) {
        const int tile = next.entry >> (LABEL_BITS + 1), live = groups_at(tile);
        bool last;
#pragma unroll 1
        do {
            last = __any_sync(ALL_LANES, next.entry >> LABEL_BITS & 1);
            multiply(sums, live, next, mine, 2 * pitch, source);
        } while (!last);
        put(sums, live, outputs + 2 * lane_t(), tile, y);
    }
}
