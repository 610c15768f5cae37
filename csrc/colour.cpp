#include "colour.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <stdexcept>
#include <string>

// Inlining is what lets each wrapper at the end of this file compile the same loop for its own CPU.
#define KERNEL inline __attribute__((always_inline))

namespace viewdistill {
namespace {

// Grey is ITU-R BT.601 luma, in 256ths.
constexpr int RED = 77, GREEN = 150, BLUE = 29;

// Fraction bits. Gains reach 8 when jitter is 1, and sums about 3,500: both still fit an int16.
constexpr int VALUE_BITS = 7, GAIN_BITS = 12, SUM_BITS = VALUE_BITS + GAIN_BITS - 16;

// Pixels per step. A constant trip count lets the compiler emit whole vectors and no remainder loop.
constexpr int64_t BLOCK = 64;

int16_t to_fixed(double value, int bits) {
    return static_cast<int16_t>(std::clamp<long>(std::lround(value * (1 << bits)), INT16_MIN, INT16_MAX));
}

// The high half of a product: a single instruction on x86.
KERNEL int16_t multiply_high(int16_t a, int16_t b) { return static_cast<int16_t>((a * b) >> 16); }

KERNEL uint8_t map_channel(uint8_t value, int16_t gain, int16_t pixel_offset) {
    const int16_t sum = multiply_high(value << VALUE_BITS, gain) + pixel_offset;
    const int16_t level = sum >> SUM_BITS;
    return static_cast<uint8_t>(std::min<int16_t>(std::max<int16_t>(level, 0), 255));
}

KERNEL void map_pixels(const uint8_t* __restrict in, uint8_t* __restrict out, int64_t pixels, ColourMap map) {
    for (int64_t i = 0; i < pixels; ++i) {
        const uint8_t r = in[3 * i], g = in[3 * i + 1], b = in[3 * i + 2];
        const uint16_t grey = RED * r + GREEN * g + BLUE * b;
        const int16_t offset = multiply_high(grey >> (8 - VALUE_BITS), map.grey_gain) + map.offset;
        out[3 * i] = map_channel(r, map.value_gain, offset);
        out[3 * i + 1] = map_channel(g, map.value_gain, offset);
        out[3 * i + 2] = map_channel(b, map.value_gain, offset);
    }
}

KERNEL void recolour_kernel(const uint8_t* in, uint8_t* out, int64_t pixels, ColourMap map) {
    if (pixels < BLOCK) return map_pixels(in, out, pixels, map);
    for (int64_t next = 0; next < pixels; next += BLOCK) {
        // The last block steps back to stay inside the run; it writes a few pixels a second time.
        const int64_t first = 3 * std::min(next, pixels - BLOCK);
        map_pixels(in + first, out + first, BLOCK, map);
    }
}

KERNEL float average_grey_kernel(const uint8_t* image, int64_t pixels) {
    constexpr int weights[3] = {RED, GREEN, BLUE};
    int64_t total = 0, done = 0;
    while (pixels - done >= BLOCK) {
        // Summing whole blocks byte by byte needs no shuffles, and 256 bytes cannot overflow 16 bits.
        uint16_t sums[3 * BLOCK] = {};
        for (int blocks = 0; blocks < 256 && pixels - done >= BLOCK; ++blocks, done += BLOCK)
            for (int i = 0; i < 3 * BLOCK; ++i) sums[i] += image[3 * done + i];
        for (int i = 0; i < 3 * BLOCK; i += 3) total += RED * sums[i] + GREEN * sums[i + 1] + BLUE * sums[i + 2];
    }
    for (int64_t i = 3 * done; i < 3 * pixels; ++i) total += weights[i % 3] * image[i];
    return static_cast<float>(static_cast<double>(total) / (256.0 * static_cast<double>(pixels)));
}

// ---- The same two loops, compiled once for each instruction set ----

struct Kernels {
    const char* name;
    void (*recolour)(const uint8_t*, uint8_t*, int64_t, ColourMap);
    float (*average_grey)(const uint8_t*, int64_t);
};

#define COMPILE_KERNELS(name, attributes)                                                             \
    attributes void recolour_##name(const uint8_t* in, uint8_t* out, int64_t pixels, ColourMap map) { \
        recolour_kernel(in, out, pixels, map);                                                        \
    }                                                                                                 \
    attributes float average_grey_##name(const uint8_t* image, int64_t pixels) {                      \
        return average_grey_kernel(image, pixels);                                                    \
    }                                                                                                 \
    constexpr Kernels name{#name, recolour_##name, average_grey_##name};

COMPILE_KERNELS(baseline, )
#ifdef __x86_64__
COMPILE_KERNELS(avx2, __attribute__((target("avx2"))))
COMPILE_KERNELS(avx512, __attribute__((target("avx512bw,avx512vl,avx512vbmi"))))
#endif

Kernels choose_kernels() {
    const char* variable = std::getenv("VIEWDISTILL_ISA");
    const std::string limit = variable && *variable ? variable : "avx512";
    if (limit != "avx512" && limit != "avx2" && limit != "baseline")
        throw std::invalid_argument("VIEWDISTILL_ISA must be avx512, avx2 or baseline, got " + limit);
#ifdef __x86_64__
    if (limit == "avx512" && __builtin_cpu_supports("avx512vbmi")) return avx512;
    if (limit != "baseline" && __builtin_cpu_supports("avx2")) return avx2;
#endif
    return baseline;
}

const Kernels& kernels() {
    static const Kernels chosen = choose_kernels();
    return chosen;
}

}  // namespace

ColourMap::ColourMap(double brightness, double contrast, double saturation, double mean_grey)
    : value_gain(to_fixed(brightness * contrast * saturation, GAIN_BITS)),
      grey_gain(to_fixed(brightness * contrast * (1 - saturation), GAIN_BITS)),
      // The extra 0.5 rounds to nearest; the rest makes up for the products, which round down.
      offset(to_fixed(brightness * (1 - contrast) * mean_grey + 0.5 + 0.5 / (1 << SUM_BITS), SUM_BITS)) {}

void recolour(const uint8_t* source, uint8_t* destination, int64_t pixels, ColourMap map) {
    kernels().recolour(source, destination, pixels, map);
}

float average_grey(const uint8_t* image, int64_t pixels) { return kernels().average_grey(image, pixels); }

const char* instruction_set() { return kernels().name; }

}  // namespace viewdistill
