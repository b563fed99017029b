// H on a list of determinants, with the tables of tables/list_links.py and tables/list_items.py.
//
// A block takes one item. It turns the held row into a bitmap with ranks in shared memory, so that
// one read says whether an alpha string is in the row, and where. devices/lists.py has the modes.

constexpr int PRODUCT = 0, SPREAD = 1, DENSITY = 2;
constexpr int MIXED_LANES = 4;   // that share a determinant's alpha links in the mixed term,
constexpr int MORE_LANES = 8;    // there if the links are many,
constexpr int ALPHA_LANES = 32;  // and in the alpha term
constexpr int AHEAD = 2;         // links that a lane fetches before it looks at any

struct Item { i64 start, count, column, width, row, first, stop; };

struct Sides {
    const double* held_x;
    double* held_y;
    i64 held_first;
    const double* x;
    double* y;
    i64 first;
};

// The sums of its first `cached` determinants are gathered in shared memory too.
template <int MODE> struct Held {
    double* sums;
    uint2* map;  // for 32 strings: a bit for each, and the number in the row of the first that is set
    const double* x;
    double* y;
    unsigned column, width;
    int cached;

    __device__ Held(const Item& item, const int* columns, const Sides& sides, int room) {
        extern __shared__ double shared[];
        sums = shared;
        map = (uint2*)(shared + room);
        x = sides.held_x + (item.start - sides.held_first);
        y = sides.held_y + (item.start - sides.held_first);
        column = item.column;
        width = item.width;
        cached = MODE == PRODUCT ? min((i64)room, item.count) : 0;
        if (MODE == SPREAD) return;
        for (int i = threadIdx.x; i < cached; i += blockDim.x) sums[i] = 0.0;
        for (unsigned i = threadIdx.x; 32 * i < width; i += blockDim.x) map[i].x = 0;
        __syncthreads();
        columns += item.start;
        for (int i = threadIdx.x; i < item.count; i += blockDim.x) {
            const unsigned at = columns[i] - column;
            atomicOr(&map[at / 32].x, 1u << at % 32);
            if (i == 0 || (columns[i - 1] - column) / 32 != at / 32) map[at / 32].y = i;
        }
        __syncthreads();
    }

    // The number in the row of the determinant with this alpha string, or -1.
    __device__ int find(int string) const {
        const unsigned at = string - column;
        if (at >= width) return -1;
        if (MODE == SPREAD) return at;
        const uint2 word = map[at / 32];
        const unsigned bit = 1u << at % 32;
        return word.x & bit ? word.y + __popc(word.x & (bit - 1)) : -1;
    }

    __device__ void add_to(int at, double value) const {
        if (at < cached) atomicAdd(sums + at, value);
        else add(y + at, value);
    }

    __device__ void finish() const {
        if (MODE != PRODUCT) return;
        __syncthreads();
        for (int i = threadIdx.x; i < cached; i += blockDim.x)
            if (sums[i] != 0.0) add(y + i, sums[i]);
    }
};

template <int LANES> __device__ __forceinline__ double group_sum(double value) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Deals the determinants of an item's partner rows to groups of LANES lanes, however short the rows
// are. Whole warps call body(link, place), with the place -1 in groups that are left over.
template <int LANES, class Body>
__device__ __forceinline__ void over_partners(const Item& item, const int* others, int stride,
                                              const i64* starts, const int* lengths, Body body) {
    constexpr int GROUPS = WARP / LANES;
    const int lane = threadIdx.x % WARP, step = blockDim.x / LANES;
    int next = threadIdx.x / WARP * GROUPS;
    for (i64 batch = item.first; batch < item.stop; batch += WARP) {
        const int row = batch + lane < item.stop ? others[(batch + lane) * stride] : -1;
        const int length = row < 0 ? 0 : lengths[row];
        int end = length;  // of this lane's partner, counted through the batch
#pragma unroll
        for (int reach = 1; reach < WARP; reach *= 2) {
            const int before = __shfl_up_sync(ALL_LANES, end, reach);
            if (lane >= reach) end += before;
        }
        const int total = __shfl_sync(ALL_LANES, end, WARP - 1);
        const int origin = row < 0 ? 0 : (int)starts[row] - (end - length);
        for (; next < total; next += step) {
            const int mine = next + lane / LANES;
            int partner = 0;
#pragma unroll
            for (int reach = WARP / 2; reach > 0; reach /= 2)
                if (__shfl_sync(ALL_LANES, end, partner + reach - 1) <= mine) partner += reach;
            const int place = __shfl_sync(ALL_LANES, origin, partner) + mine;
            body(batch + partner, mine < total ? place : -1);
        }
        next -= (total + GROUPS - 1) / GROUPS * GROUPS;
    }
}

template <int MODE, int LANES>
__device__ __forceinline__ void mixed_item(const Item& item, const i64* starts, const int* lengths,
                                           const int* columns, const int4* partners,
                                           const i64* link_starts, const int2* links, int classes,
                                           double* integrals, int labels, double flip,
                                           const Sides& sides, int room) {
    const Held<MODE> held(item, columns, sides, room);
    const int lane = threadIdx.x % LANES;
    over_partners<LANES>(item, (const int*)partners, 4, starts, lengths, [&](i64 k, int place) {
        double sum = 0.0;
        if (place >= 0) {
            const int4 partner = __ldg(partners + k);  // its row, code, class and flip
            const int string = __ldg(columns + place);
            const i64* bounds = link_starts + (i64)string * classes + partner.z;
            const int2* mine = links + __ldg(bounds);
            const int count = __ldg(bounds + 1) - __ldg(bounds);
            // Within the held row, a pair is met from its higher alpha string.
            const bool within = MODE != SPREAD && partner.x == item.row;
            const unsigned limit = within ? string + (MODE == DENSITY) : 0x7fffffff;
            const double theirs = signed_by(__ldg(sides.x + (place - sides.first)), partner.y << 31);
            double* values = integrals + (i64)(partner.y >> 2) * labels;
            for (int i = lane; i < count; i += AHEAD * LANES) {
                int2 link[AHEAD];
                int at[AHEAD];
                double value[AHEAD], ours[AHEAD];
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    const int number = i + j * LANES;
                    link[j] = number < count ? __ldg(mine + number) : make_int2(-1, 0);
                }
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    const bool flips = link[j].y >> 1 == partner.w;
                    at[j] = (unsigned)link[j].x < limit && (labels || flips) ? held.find(link[j].x) : -1;
                    const bool read = MODE != DENSITY && at[j] >= 0 && labels;
                    value[j] = (read ? __ldg(values + (link[j].y >> 2)) : 0.0) + (flips ? flip : 0.0);
                    ours[j] = MODE != SPREAD && at[j] >= 0 ? __ldg(held.x + at[j]) : 0.0;
                }
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    if (at[j] < 0) continue;
                    const double element = signed_by(MODE == DENSITY ? 1.0 : value[j], link[j].y << 31);
                    if (MODE == DENSITY) add(values + (link[j].y >> 2), element * theirs * ours[j]);
                    else held.add_to(at[j], element * theirs);
                    sum = fma(element, ours[j], sum);
                }
            }
            sum = signed_by(sum, partner.y << 31);
        }
        if (MODE != PRODUCT) return;
        sum = group_sum<LANES>(sum);
        if (lane == 0 && sum != 0.0) add(sides.y + (place - sides.first), sum);
    });
    held.finish();
}

template <int MODE>
__device__ __forceinline__ void beta_item(const Item& item, const i64* starts, const int* lengths,
                                          const int* columns, const int* others, double* values,
                                          const Sides& sides, int room) {
    const Held<MODE> held(item, columns, sides, room);
    over_partners<1>(item, others, 1, starts, lengths, [&](i64 k, int place) {
        if (place < 0) return;
        const double theirs = __ldg(sides.x + (place - sides.first));
        const int at = held.find(__ldg(columns + place));
        if (at < 0) return;
        if (MODE == DENSITY) return add(values + k, theirs * __ldg(held.x + at));
        const double value = __ldg(values + k);
        if (MODE == PRODUCT) add(sides.y + (place - sides.first), value * __ldg(held.x + at));
        held.add_to(at, value * theirs);
    });
    held.finish();
}

template <int MODE>
__device__ __forceinline__ void alpha_item(const Item& item, const int* columns,
                                           const i64* link_starts, const int* others,
                                           double* values, const Sides& sides, int room) {
    const Held<MODE> held(item, columns, sides, room);
    const int lane = threadIdx.x % ALPHA_LANES;
    for (i64 batch = item.first; batch < item.stop; batch += blockDim.x / ALPHA_LANES) {
        const i64 place = batch + threadIdx.x / ALPHA_LANES;
        double sum = 0.0;
        if (place < item.stop) {
            const i64* bounds = link_starts + __ldg(columns + place);
            const i64 first = __ldg(bounds);
            const int count = __ldg(bounds + 1) - first;
            const double theirs = __ldg(sides.x + (place - sides.first));
            for (int i = lane; i < count; i += AHEAD * ALPHA_LANES) {
                int at[AHEAD];
                double value[AHEAD], ours[AHEAD];
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    const int number = i + j * ALPHA_LANES;
                    at[j] = number < count ? __ldg(others + first + number) : -1;
                }
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    at[j] = held.find(at[j]);
                    const bool read = MODE != DENSITY && at[j] >= 0;
                    value[j] = read ? __ldg(values + first + i + j * ALPHA_LANES) : 0.0;
                    ours[j] = MODE != SPREAD && at[j] >= 0 ? __ldg(held.x + at[j]) : 0.0;
                }
#pragma unroll
                for (int j = 0; j < AHEAD; ++j) {
                    if (at[j] < 0) continue;
                    if (MODE == DENSITY) add(values + first + i + j * ALPHA_LANES, theirs * ours[j]);
                    else held.add_to(at[j], value[j] * theirs);
                    sum = fma(value[j], ours[j], sum);
                }
            }
        }
        if (MODE != PRODUCT) continue;
        sum = group_sum<ALPHA_LANES>(sum);
        if (lane == 0 && sum != 0.0) add(sides.y + (place - sides.first), sum);
    }
    held.finish();
}

// With labels = 0 there are no integrals, and only the flips are left.
extern "C" __global__ void __launch_bounds__(1024)
list_mixed(const Item* items, const i64* starts, const int* lengths, const int* columns,
           const int4* partners, const i64* link_starts, const int2* links, int classes,
           double* integrals, int labels, double flip, int many_links, int mode,
           const double* held_x, double* held_y, i64 held_first, const double* x, double* y,
           i64 first, int room) {
    const Sides sides = {held_x, held_y, held_first, x, y, first};
    const auto run = [&](auto of_mode, auto lanes) {
        mixed_item<of_mode.value, lanes.value>(items[blockIdx.x], starts, lengths, columns, partners,
                                               link_starts, links, classes, integrals, labels, flip,
                                               sides, room);
    };
    if (mode == SPREAD) run(Count<SPREAD>(), Count<MORE_LANES>());
    else if (mode == DENSITY) run(Count<DENSITY>(), Count<MORE_LANES>());
    else if (many_links) run(Count<PRODUCT>(), Count<MORE_LANES>());
    else run(Count<PRODUCT>(), Count<MIXED_LANES>());
}

extern "C" __global__ void __launch_bounds__(1024)
list_beta(const Item* items, const i64* starts, const int* lengths, const int* columns,
          const int* others, double* values, int mode, const double* held_x, double* held_y,
          i64 held_first, const double* x, double* y, i64 first, int room) {
    const Sides sides = {held_x, held_y, held_first, x, y, first};
    with_count<3>(mode + 1, [&](auto n) {
        beta_item<n.value - 1>(items[blockIdx.x], starts, lengths, columns, others, values, sides,
                               room);
    });
}

extern "C" __global__ void __launch_bounds__(1024)
list_alpha(const Item* items, const int* columns, const i64* link_starts, const int* others,
           double* values, int mode, const double* held_x, double* held_y, i64 held_first,
           const double* x, double* y, i64 first, int room) {
    const Sides sides = {held_x, held_y, held_first, x, y, first};
    with_count<3>(mode + 1, [&](auto n) {
        alpha_item<n.value - 1>(items[blockIdx.x], columns, link_starts, others, values, sides, room);
    });
}

// y += (energies + constant + factor closed) x. An array that is left out has a count of 0.
extern "C" __global__ void list_diagonal(i64 n, const double* energies, i64 n_energies,
                                         const unsigned char* closed, i64 n_closed, double constant,
                                         double factor, const double* x, double* y) {
    const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const double entry = (n_energies ? energies[i] : 0.0) + (n_closed ? factor * closed[i] : 0.0);
    y[i] += (entry + constant) * x[i];
}
