// Widening packed weights on a CPU. packed/formats.py is the specification.
// widening.py defines RUN; FILE_DTYPE and OUT_DTYPE, each one of the three below; and either LEVELS, the 16 of a
// 4-bit format, or STEP, the distance between the levels of signed bytes.

#include <stdint.h>
#ifdef __SSSE3__
#include <tmmintrin.h>
#endif

#define JOIN(a, b) a##b
#define NAMED(prefix, dtype) JOIN(prefix, dtype)

typedef float stored_float32;
static inline float from_float32(float value) { return value; }
static inline float to_float32(float value) { return value; }

typedef uint16_t stored_bfloat16;
static inline float from_bfloat16(uint16_t bits) {
    return (union { uint32_t i; float f; }){.i = (uint32_t)bits << 16}.f;
}
static inline uint16_t to_bfloat16(float value) {  // to the nearest, and a tie to even. No value is NaN.
    uint32_t bits = (union { uint32_t i; float f; }){.f = value}.i;
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

#ifdef __FLT16_MAX__  // an older compiler lacks the type, and can still build the other kernels
typedef _Float16 stored_float16;
static inline float from_float16(_Float16 value) { return value; }
static inline _Float16 to_float16(float value) { return value; }
#endif

typedef NAMED(stored_, FILE_DTYPE) Scale;
typedef NAMED(stored_, OUT_DTYPE) Out;

static inline Out dequantise(float level, float scale) {
    Scale in_file = NAMED(to_, FILE_DTYPE)(level * scale);
    return NAMED(to_, OUT_DTYPE)(NAMED(from_, FILE_DTYPE)(in_file));
}

#ifdef LEVELS

enum { CODE_BYTES = RUN / 2 };

#ifdef __SSSE3__
// One shuffle looks up 16 bytes at once. So values of two bytes take one for their low bytes, and one for their high.
static inline void look_up_by_shuffles(const __m128i *values, const __m128i *codes, __m128i *out) {
    const __m128i apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    __m128i front = _mm_shuffle_epi8(_mm_loadu_si128(values), apart);
    __m128i back = _mm_shuffle_epi8(_mm_loadu_si128(values + 1), apart);
    __m128i low_bytes = _mm_unpacklo_epi64(front, back), high_bytes = _mm_unpackhi_epi64(front, back);
    for (int part = 0; part < CODE_BYTES / 16; part++) {
        __m128i pairs = _mm_loadu_si128(codes + part), mask = _mm_set1_epi8(15);
        __m128i firsts = _mm_srli_epi16(pairs, 4) & mask, seconds = pairs & mask;
        __m128i in_order[2] = {_mm_unpacklo_epi8(firsts, seconds), _mm_unpackhi_epi8(firsts, seconds)};
        for (int half = 0; half < 2; half++) {
            __m128i low = _mm_shuffle_epi8(low_bytes, in_order[half]);
            __m128i high = _mm_shuffle_epi8(high_bytes, in_order[half]);
            _mm_storeu_si128(out++, _mm_unpacklo_epi8(low, high));
            _mm_storeu_si128(out++, _mm_unpackhi_epi8(low, high));
        }
    }
}
#endif

// A run has only 16 different values, so they are computed once and then looked up.
static inline void widen_run(const uint8_t *restrict codes, float scale, Out *restrict out) {
    static const float levels[16] = {LEVELS};
    Out values[16];
    #pragma omp simd
    for (int code = 0; code < 16; code++) values[code] = dequantise(levels[code], scale);
#ifdef __SSSE3__
    if (sizeof(Out) == 2) {
        look_up_by_shuffles((const __m128i *)values, (const __m128i *)codes, (__m128i *)out);
        return;
    }
#endif
    for (int pair = 0; pair < CODE_BYTES; pair++) {
        out[2 * pair] = values[codes[pair] >> 4];
        out[2 * pair + 1] = values[codes[pair] & 15];
    }
}

#else

enum { CODE_BYTES = RUN };

static inline void widen_run(const uint8_t *restrict codes, float scale, Out *restrict out) {
    #pragma omp simd
    for (int place = 0; place < RUN; place++) out[place] = dequantise((int8_t)codes[place] * (float)STEP, scale);
}

#endif

void widen(const uint8_t *codes, const Scale *scales, Out *out, int64_t runs, int64_t threads) {
    #pragma omp parallel for num_threads(threads) schedule(static) if (runs > 1024)
    for (int64_t run = 0; run < runs; run++)
        widen_run(codes + run * CODE_BYTES, NAMED(from_, FILE_DTYPE)(scales[run]), out + run * RUN);
}
