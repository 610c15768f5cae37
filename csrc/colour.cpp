#include "colour.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Inlining is what lets each wrapper at the end of this file compile a loop for its own CPU.
#define KERNEL inline __attribute__((always_inline))

namespace viewdistill {
namespace {

// ---- What is computed ----
//
// For each pixel, in real numbers:
//
//     grey = 0.299 * in[R] + 0.587 * in[G] + 0.114 * in[B]
//     for c in R, G, B:
//         out[c] = clamp(round(value_gain * in[c] + grey_gain * grey + offset), 0, 255)
//
// So out[c] is a weighted sum of the pixel's three bytes. `map_pixels` takes that sum in 16-bit fixed point,
// one byte at a time, and stays within one grey level of the formula. The vector loops give the same bytes.

constexpr double LUMA[3] = {0.299, 0.587, 0.114};  // a pixel's grey, as in ITU-R BT.601

// Fraction bits of fixed-point numbers. multiply_high adds those of its factors and takes away 16.
// At the largest jitter a weight stays under 16 and a sum under 4,096, so neither overflows.
constexpr int LUMA_BITS = 15, GAIN_BITS = 12, WEIGHT_BITS = LUMA_BITS + GAIN_BITS - 16;
constexpr int SUM_BITS = 8 + WEIGHT_BITS - 16;

constexpr int16_t fixed_luma(int channel) { return static_cast<int16_t>(LUMA[channel] * (1 << LUMA_BITS)); }

struct FixedMap {
    int16_t value_gain, grey_gain, offset;
};

KERNEL int16_t to_fixed(double value, int bits) {
    return static_cast<int16_t>(std::lround(value * (1 << bits)));
}

// The high half of a product: one instruction for a whole vector on x86.
KERNEL int16_t multiply_high(int16_t a, int16_t b) { return static_cast<int16_t>((a * b) >> 16); }

// Spreads a byte over the whole range of an int16.
KERNEL int16_t centre(uint8_t byte) { return static_cast<int16_t>((byte - 128) * 256); }

KERNEL int16_t to_byte(int16_t sum) { return std::min<int16_t>(std::max<int16_t>(sum >> SUM_BITS, 0), 255); }

KERNEL FixedMap to_fixed_map(ColourMap map) {
    // Undoes the centring. The 0.5 rounds to nearest, and the 1 makes up for products that round down.
    const int16_t offset = to_fixed(map.offset + 128 * (map.value_gain + map.grey_gain) + 0.5, SUM_BITS) + 1;
    return {to_fixed(map.value_gain, WEIGHT_BITS), to_fixed(map.grey_gain, GAIN_BITS), offset};
}

// What input channel `from` adds to every output channel, through the pixel's grey.
KERNEL int16_t grey_weight(FixedMap map, int from) { return multiply_high(fixed_luma(from), map.grey_gain); }

KERNEL void map_pixels(const uint8_t* in, uint8_t* out, int64_t pixels, FixedMap map) {
    for (int64_t at = 0; at < 3 * pixels; at += 3) {
        for (int to = 0; to < 3; ++to) {
            int16_t sum = map.offset;
            for (int from = 0; from < 3; ++from) {
                const int16_t weight = grey_weight(map, from) + (from == to ? map.value_gain : 0);
                sum += multiply_high(centre(in[at + from]), weight);
            }
            out[at + to] = static_cast<uint8_t>(to_byte(sum));
        }
    }
}

// ---- Loops that the compiler vectorises for any CPU ----

// Bytes per step: whole pixels, and whole vectors of every width.
constexpr int BLOCK = 192;

// Splitting RGBRGB... into planes takes shuffles, which cost more than all the arithmetic. Instead, note that
// the other bytes of a pixel are at most two away. So every output byte is a weighted sum of the five input
// bytes around it, with weight 0 on those of other pixels, and the weights repeat every three bytes.
constexpr int REACH = 2, TAPS = 2 * REACH + 1;

// A 16-bit lane holds an even and an odd byte, so a block's weights are indexed [parity][tap][lane].
struct Weights {
    alignas(64) int16_t at[2][TAPS][BLOCK / 2];
};
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the even byte must be the low half of a lane");

// The weights that give every byte the grey of its pixel.
constexpr Weights GREY_WEIGHTS = [] {
    Weights weights{};
    for (int byte = 0; byte < BLOCK; ++byte)
        for (int channel = 0; channel < 3; ++channel)
            weights.at[byte % 2][REACH + channel - byte % 3][byte / 2] = fixed_luma(channel);
    return weights;
}();

// Written for one lane; the compiler does a vector of lanes at once. Reads REACH bytes past both ends.
KERNEL void map_block(const uint8_t* __restrict in, uint8_t* __restrict out, const Weights& weights,
                      int16_t offset) {
    for (int lane = 0; lane < BLOCK / 2; ++lane) {
        // The lane's two bytes and the two on either side, each as centre() gives it.
        int16_t window[TAPS + 1];
        for (int i = 0; i < TAPS + 1; i += 2) {
            uint16_t pair;
            std::memcpy(&pair, in + 2 * lane - REACH + i, 2);
            pair ^= 0x8080;
            window[i] = static_cast<int16_t>(pair << 8);
            window[i + 1] = static_cast<int16_t>(pair & 0xff00);
        }
        int16_t even = offset, odd = offset;
        for (int tap = 0; tap < TAPS; ++tap) {
            even += multiply_high(window[tap], weights.at[0][tap][lane]);
            odd += multiply_high(window[tap + 1], weights.at[1][tap][lane]);
        }
        const uint16_t both = to_byte(even) | to_byte(odd) << 8;
        std::memcpy(out + 2 * lane, &both, 2);
    }
}

KERNEL void recolour_kernel(const uint8_t* in, uint8_t* out, int64_t pixels, FixedMap map,
                            const uint8_t* next) {
    constexpr int STEP = BLOCK / 3;  // pixels
    constexpr int MARGIN = 1;        // pixels at either end that a block reads but does not map
    if (pixels < MARGIN + STEP + MARGIN) return map_pixels(in, out, pixels, map);

    Weights weights;
    for (int parity = 0; parity < 2; ++parity)
        for (int tap = 0; tap < TAPS; ++tap)
            for (int lane = 0; lane < BLOCK / 2; ++lane)
                weights.at[parity][tap][lane] =
                    multiply_high(GREY_WEIGHTS.at[parity][tap][lane], map.grey_gain) +
                    (tap == REACH ? map.value_gain : 0);

    const int64_t end = pixels - MARGIN;
    map_pixels(in, out, MARGIN, map);
    for (int64_t pixel = MARGIN; pixel < end; pixel += STEP) {
        const int64_t at = 3 * std::min(pixel, end - STEP);  // the last block overlaps the one before it
        prefetch(next + at, BLOCK);
        map_block(in + at, out + at, weights, map.offset);
    }
    map_pixels(in + 3 * end, out + 3 * end, MARGIN, map);
}

KERNEL float average_grey_kernel(const uint8_t* image, int64_t pixels) {
    const int64_t bytes = 3 * pixels;
    int64_t totals[3] = {}, at = 0;
    while (at + BLOCK <= bytes) {
        // Adding whole blocks byte by byte needs no shuffles, and 256 bytes cannot overflow 16 bits.
        uint16_t sums[BLOCK] = {};
        for (int blocks = 0; blocks < 256 && at + BLOCK <= bytes; ++blocks, at += BLOCK)
            for (int i = 0; i < BLOCK; ++i) sums[i] += image[at + i];
        for (int i = 0; i < BLOCK; i += 3)
            for (int channel = 0; channel < 3; ++channel) totals[channel] += sums[i + channel];
    }
    for (; at < bytes; ++at) totals[at % 3] += image[at];
    return static_cast<float>((LUMA[0] * totals[0] + LUMA[1] * totals[1] + LUMA[2] * totals[2]) / pixels);
}

// ---- One version of each loop for each instruction set ----

struct Kernels {
    const char* name;
    void (*recolour)(const uint8_t*, uint8_t*, int64_t, FixedMap, const uint8_t*);
    float (*average_grey)(const uint8_t*, int64_t);
};

constexpr Kernels baseline{"baseline", recolour_kernel, average_grey_kernel};

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512bw")))

using Lanes = int16_t __attribute__((vector_size(32)));

// With AVX2 the five taps are much slower than memory, so a byte shuffle fetches just the three that count.
// A shuffle stays within each 16-byte half of a vector, and a half has room for the sums of 8 bytes.
// Returns bytes 0 to 7 and 16 to 23, not yet clamped. Byte 0 is of channel `first`.
AVX2 KERNEL __m256i map_16_bytes(const uint8_t* in, int16_t first, FixedMap map) {
    const __m256i window = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in - REACH));
    const __m256i centred = _mm256_xor_si256(window, _mm256_set1_epi8(-128));

    // Only the window changes from step to step, so the compiler works out the places and weights once.
    constexpr Lanes byte{0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23};
    const Lanes to = (byte + first) % 3;
    Lanes sum = Lanes{} + map.offset;
    for (int16_t from = 0; from < 3; ++from) {
        constexpr int16_t ZERO_LOW_BYTE = 0x80;
        const Lanes place = (byte & 15) + REACH - to + from;
        const Lanes weight = grey_weight(map, from) + ((to == from) & map.value_gain);
        const __m256i value = _mm256_shuffle_epi8(centred, __m256i(place << 8 | ZERO_LOW_BYTE));
        sum += Lanes(_mm256_mulhi_epi16(value, __m256i(weight)));
    }
    return __m256i(sum >> SUM_BITS);
}

AVX2 KERNEL void map_32_pixels(const uint8_t* in, uint8_t* out, FixedMap map) {
#pragma GCC unroll 3
    for (int byte = 0; byte < 3 * 32; byte += sizeof(__m256i)) {
        const __m256i low = map_16_bytes(in + byte, byte % 3, map);
        const __m256i high = map_16_bytes(in + byte + 8, (byte + 8) % 3, map);
        const __m256i clamped = _mm256_packus_epi16(low, high);  // takes 8 bytes from each in turn
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + byte), clamped);
    }
}

AVX2 void recolour_avx2(const uint8_t* in, uint8_t* out, int64_t pixels, FixedMap map, const uint8_t* next) {
    constexpr int STEP = 32;           // pixels
    constexpr int MARGIN = 2;          // pixels at either end that a step reads but does not map
    constexpr int WRITE_AHEAD = 3072;  // bytes by which fetching the destination leads writing it
    if (pixels < MARGIN + STEP + MARGIN) return map_pixels(in, out, pixels, map);

    // Steps whose stores are aligned are faster. The first and the last step are not, and overlap the others.
    const int64_t end = pixels - MARGIN;
    int64_t aligned = MARGIN;
    while (reinterpret_cast<uintptr_t>(out + 3 * aligned) % sizeof(__m256i) != 0) ++aligned;

    map_pixels(in, out, MARGIN, map);
    for (int64_t pixel = aligned - STEP; pixel < end; pixel += STEP) {
        const int64_t at = 3 * std::clamp<int64_t>(pixel, MARGIN, end - STEP);
        prefetch(next + at, 3 * STEP);
        prefetch(out + at + WRITE_AHEAD, 3 * STEP);
        map_32_pixels(in + at, out + at, map);
    }
    map_pixels(in + 3 * end, out + 3 * end, MARGIN, map);
}

AVX512 void recolour_avx512(const uint8_t* in, uint8_t* out, int64_t pixels, FixedMap map,
                            const uint8_t* next) {
    recolour_kernel(in, out, pixels, map, next);
}

AVX2 float average_grey_avx2(const uint8_t* image, int64_t pixels) {
    return average_grey_kernel(image, pixels);
}

AVX512 float average_grey_avx512(const uint8_t* image, int64_t pixels) {
    return average_grey_kernel(image, pixels);
}

constexpr Kernels avx2{"avx2", recolour_avx2, average_grey_avx2};
constexpr Kernels avx512{"avx512", recolour_avx512, average_grey_avx512};
#endif

Kernels choose_kernels() {
    const char* variable = std::getenv("VIEWDISTILL_ISA");
    const std::string limit = variable && *variable ? variable : "avx512";
    if (limit != "avx512" && limit != "avx2" && limit != "baseline")
        throw std::invalid_argument("VIEWDISTILL_ISA must be avx512, avx2 or baseline, got " + limit);
#ifdef __x86_64__
    if (limit == "avx512" && __builtin_cpu_supports("avx512bw")) return avx512;
    if (limit != "baseline" && __builtin_cpu_supports("avx2")) return avx2;
#endif
    return baseline;
}

const Kernels& kernels() {
    static const Kernels chosen = choose_kernels();
    return chosen;
}

}  // namespace

void recolour(const uint8_t* source, uint8_t* destination, int64_t pixels, ColourMap map,
              const uint8_t* next) {
    kernels().recolour(source, destination, pixels, to_fixed_map(map), next);
}

float average_grey(const uint8_t* image, int64_t pixels) { return kernels().average_grey(image, pixels); }

const char* instruction_set() { return kernels().name; }

}  // namespace viewdistill
