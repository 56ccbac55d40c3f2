// The loops around an update or a norm on a CPU. native.py defines the columns of table.py, WIDTH (a row's
// length) and either the norm's Element and its AS_FLOAT, or an update's READ_INPUTS, SET_UP, FETCH_ALL and UPDATE.
// An update of 8- and 16-bit tensors also has SET_UP_PAIRS and UPDATE_PAIR: see pairs.py.

#include <stdbool.h>
#include <stdint.h>

#if defined(__AVX2__) && !defined(__AVX512F__)
#define AVX2_ALONE
#endif

static inline float as_float(int32_t bits) { return (union { int32_t i; float f; }){.i = bits}.f; }
static inline int32_t as_int32_t(float value) { return (union { int32_t i; float f; }){.f = value}.i; }

typedef struct { const int64_t *row; int64_t start, stop; } Tile;

static inline Tile find_tile(const int64_t *table, int64_t rows, int64_t number) {
    int64_t low = 0, high = rows;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (table[middle * WIDTH + FIRST_TILE] <= number) low = middle; else high = middle;
    }
    const int64_t *row = table + low * WIDTH;
    int64_t start = (number - row[FIRST_TILE]) * TILE;
    return (Tile){row, start, start + TILE < row[COUNT] ? start + TILE : row[COUNT]};
}

#ifdef UPDATE

enum { AHEAD = 1024 };  // the processor's own prefetching stops at each page
enum { RUN = 64, CACHE_LINE = 64 };

#define FETCH(tensor) \
    for (int at = 0; at < RUN; at += CACHE_LINE / sizeof *tensor) __builtin_prefetch(tensor + start + AHEAD + at);

// UPDATE addresses an element by `place`, and draws its noise by `index`: the same number, in 32 bits.
#define UPDATE_NEXT(count) \
    _Pragma("omp simd") for (int32_t lane = 0; lane < (count); lane++) { \
        int64_t place = (int64_t)start + lane; \
        int32_t index = start + lane; \
        UPDATE \
    }

#if defined(AVX2_ALONE) && defined(UPDATE_PAIR)

typedef int32_t __attribute__((aligned(1), may_alias)) unaligned_int32_t;
typedef int16_t __attribute__((aligned(1), may_alias)) unaligned_int16_t;

// Update all whole runs, and return where they end. Here `place` counts pairs. A tile starts at an even element.
static inline int32_t update_pairs(const int64_t *row, const float *scalars, int32_t first, int32_t stop) {
    READ_INPUTS
    SET_UP_PAIRS
    int32_t start = first / 2;
    for (; start + RUN <= stop / 2; start += RUN) {
        FETCH_ALL
        #pragma omp simd
        for (int32_t lane = 0; lane < RUN; lane++) {
            int64_t place = (int64_t)start + lane;
            int32_t index = 2 * (start + lane);
            UPDATE_PAIR
        }
    }
    return 2 * start;
}

#else
#define update_pairs(row, scalars, first, stop) (first)
#endif

static inline void update_tile(const int64_t *row, const float *scalars, int32_t start, int32_t stop) {
    start = update_pairs(row, scalars, start, stop);
    READ_INPUTS
    SET_UP
    for (; start + RUN <= stop; start += RUN) {
        FETCH_ALL
        UPDATE_NEXT(RUN)
    }
    UPDATE_NEXT(stop - start)
}

void run(const int64_t *table, int64_t rows, int64_t tiles, int64_t threads, const float *scalars) {
    #pragma omp parallel for num_threads(threads) schedule(dynamic, 16) if (tiles > 16)
    for (int64_t number = 0; number < tiles; number++) {
        Tile tile = find_tile(table, rows, number);
        const float *own = scalars + tile.row[SLOT];
        if (!__builtin_isnan(own[0])) update_tile(tile.row, own, tile.start, tile.stop);  // see fusion.update
    }
}

#else

enum { AHEAD = 2048 };
enum { LANES = 32 };  // the order of the sum is written out, so that every processor gives the same one

static inline double add_square(double sum, Element element, double ceiling) {
    double x = AS_FLOAT(element);
#if defined(AVX2_ALONE) && defined(__FMA__)
    if (ceiling == 0) return __builtin_fma(x, x, sum);  // the square is exact, so fusing changes no bit
#endif
    return sum + (ceiling == 0 ? x * x : (x * x + ceiling) - ceiling);  // see fusion.sums_of_squares
}

static inline double sum_tile(const Element *address, int64_t start, int64_t stop, double ceiling) {
    double lanes[LANES] = {0}, sum = 0;
    for (; start + LANES <= stop; start += LANES) {
        __builtin_prefetch(address + start + AHEAD);  // the processor's own stops at each page
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = add_square(lanes[lane], address[start + lane], ceiling);
    }
    for (; start < stop; start++) sum = add_square(sum, address[start], ceiling);
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

void run(const int64_t *table, int64_t rows, int64_t tiles, int64_t threads,
         const double *ceilings, double *of_tiles, double *sums) {
    #pragma omp parallel for num_threads(threads) schedule(dynamic, 16) if (tiles > 16)
    for (int64_t number = 0; number < tiles; number++) {
        Tile tile = find_tile(table, rows, number);
        const Element *address = (const Element *)tile.row[ADDRESSES];
        double ceiling = ceilings[tile.row[SLOT]];
        // With a literal zero, the compiler makes a loop of its own for the usual case.
        of_tiles[number] = ceiling == 0 ? sum_tile(address, tile.start, tile.stop, 0)
                                        : sum_tile(address, tile.start, tile.stop, ceiling);
    }
    for (int64_t number = 0; number < tiles; number++)
        sums[find_tile(table, rows, number).row[SLOT]] += of_tiles[number];
}

#endif
