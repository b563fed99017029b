// Forms the off-diagonal elements of a same-spin term from the strings' families, in the order and
// with the formulas of tables/list_elements.py.

struct String {
    unsigned long long lo, hi;

    __device__ String operator&(String other) const { return {lo & other.lo, hi & other.hi}; }
    __device__ String operator^(String other) const { return {lo ^ other.lo, hi ^ other.hi}; }
    __device__ int electrons() const { return __popcll(lo) + __popcll(hi); }
    __device__ int below(int p) const {
        return p < 64 ? __popcll(lo & ~(~0ull << p)) : __popcll(lo) + __popcll(hi & ~(~0ull << (p - 64)));
    }
    // Empties the lowest occupied orbital, and gives it.
    __device__ int take() {
        const int p = lo ? __ffsll(lo) - 1 : 63 + __ffsll(hi);
        if (lo) lo &= lo - 1;
        else hi &= hi - 1;
        return p;
    }
};

struct Integrals {
    const double* h1;
    const double* eri;
    const int* pair;
    int norb, labels;

    // (pq|rs) - (ps|rq)
    __device__ double antisymmetrized(int p, int r, int q, int s) const {
        return eri[(i64)pair[p * norb + q] * labels + pair[r * norb + s]]
             - eri[(i64)pair[p * norb + s] * labels + pair[r * norb + q]];
    }

    __device__ double element(String bra, String ket, int apart) const {
        String common = bra & ket, filled = bra ^ common, emptied = ket ^ common;
        const int p = filled.take(), q = emptied.take();
        int passed = common.below(p) + common.below(q);
        double value;
        if (apart == 2) {
            const int r = filled.take(), s = emptied.take();
            passed += common.below(r) + common.below(s);
            value = antisymmetrized(p, r, q, s);
        } else {
            value = h1[p * norb + q];
            while (common.lo || common.hi) {
                const int k = common.take();
                value += antisymmetrized(p, k, q, k);
            }
        }
        return passed & 1 ? -value : value;
    }
};

// A warp takes one row, unless `starts` leaves it no room. With norb = 0 the values are zeros.
extern "C" __global__ void list_elements(const String* words, const i64* irreps,
                                         const i64* single_starts, const int* single_members,
                                         const i64* single_string_starts, const int* single_of_string,
                                         const i64* double_starts, const int* double_members,
                                         const i64* double_string_starts, const int* double_of_string,
                                         int order, const double* h1, const double* eri,
                                         const int* pair, int norb, int labels, const i64* rows,
                                         i64 n_rows, const i64* keys, const i64* bounds,
                                         const i64* starts, int* others, double* values) {
    const i64 row = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= n_rows || starts[row] == starts[row + 1]) return;
    const Integrals integrals = {h1, eri, pair, norb, labels};
    const int lane = threadIdx.x % WARP;
    const i64 i = rows[row], bound = bounds[row], irrep = irreps[i];
    const String bra = words[i];
    i64 place = starts[row];
    for (int apart = 1; apart <= order; ++apart) {
        const i64* family_starts = apart == 1 ? single_starts : double_starts;
        const int* members = apart == 1 ? single_members : double_members;
        const i64* string_starts = apart == 1 ? single_string_starts : double_string_starts;
        const int* of_string = apart == 1 ? single_of_string : double_of_string;
        for (i64 entry = string_starts[i]; entry < string_starts[i + 1]; ++entry) {
            const i64* family = family_starts + of_string[entry];
            for (i64 batch = family[0]; batch < family[1]; batch += WARP) {
                const int j = batch + lane < family[1] ? members[batch + lane] : -1;
                const bool linked = j >= 0 && keys[j] <= bound && irreps[j] == irrep
                                 && (bra ^ words[j]).electrons() == 2 * apart;
                const unsigned found = __ballot_sync(ALL_LANES, linked);
                if (linked) {
                    const i64 mine = place + __popc(found & ((1u << lane) - 1));
                    others[mine] = j;
                    values[mine] = norb ? integrals.element(bra, words[j], apart) : 0.0;
                }
                place += __popc(found);
            }
        }
    }
}
