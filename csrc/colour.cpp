#include "colour.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

// Inlining is what lets each wrapper at the end of this file compile the same loop for its own CPU.
#define KERNEL inline __attribute__((always_inline))

namespace viewdistill {
namespace {

constexpr double LUMA[3] = {0.299, 0.587, 0.114};  // a pixel's grey, as in ITU-R BT.601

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

// Fraction bits of fixed-point numbers. multiply_high adds those of its factors and takes away 16.
// At the largest jitter a weight stays under 16 and a sum under 4,096, so neither overflows.
constexpr int LUMA_BITS = 15, GAIN_BITS = 12, WEIGHT_BITS = LUMA_BITS + GAIN_BITS - 16;
constexpr int SUM_BITS = 8 + WEIGHT_BITS - 16;

// The weights that give every byte the grey of its pixel.
constexpr Weights GREY_WEIGHTS = [] {
    Weights weights{};
    for (int byte = 0; byte < BLOCK; ++byte)
        for (int channel = 0; channel < 3; ++channel)
            weights.at[byte % 2][REACH + channel - byte % 3][byte / 2] = LUMA[channel] * (1 << LUMA_BITS);
    return weights;
}();

KERNEL int16_t to_fixed(double value, int bits) {
    return static_cast<int16_t>(std::lround(value * (1 << bits)));
}

// The high half of a product: one instruction for a whole vector on x86.
KERNEL int16_t multiply_high(int16_t a, int16_t b) { return static_cast<int16_t>((a * b) >> 16); }

KERNEL int16_t to_byte(int16_t sum) { return std::min<int16_t>(std::max<int16_t>(sum >> SUM_BITS, 0), 255); }

// Written for one lane; the compiler does a vector of lanes at once. Reads REACH bytes past both ends.
KERNEL void map_block(const uint8_t* __restrict in, uint8_t* __restrict out, const Weights& weights,
                      int16_t offset) {
    for (int lane = 0; lane < BLOCK / 2; ++lane) {
        // The lane's two bytes and the two on either side, each as (byte - 128) * 256 to fill an int16.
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

KERNEL void recolour_kernel(const uint8_t* in, uint8_t* out, int64_t pixels, ColourMap map,
                            const uint8_t* next) {
    const int16_t grey_gain = to_fixed(map.grey_gain, GAIN_BITS);
    const int16_t value_gain = to_fixed(map.value_gain, WEIGHT_BITS);
    Weights weights;
    for (int parity = 0; parity < 2; ++parity)
        for (int tap = 0; tap < TAPS; ++tap)
            for (int lane = 0; lane < BLOCK / 2; ++lane)
                weights.at[parity][tap][lane] = multiply_high(GREY_WEIGHTS.at[parity][tap][lane], grey_gain) +
                                                (tap == REACH ? value_gain : 0);
    // Undoes the centring. The 0.5 rounds to nearest, and the 1 makes up for products that round down.
    const int16_t offset = to_fixed(map.offset + 128 * (map.value_gain + map.grey_gain) + 0.5, SUM_BITS) + 1;

    const int64_t bytes = 3 * pixels;
    for (int64_t at = 0; at < bytes; at += BLOCK) {
        prefetch(next + at, BLOCK);
        if (at >= REACH && at + BLOCK + REACH <= bytes) {
            map_block(in + at, out + at, weights, offset);
        } else {
            // A block at either end would read outside the run, so it goes through a padded copy.
            uint8_t padded[REACH + BLOCK + REACH] = {}, mapped[BLOCK];
            const int64_t length = std::min<int64_t>(BLOCK, bytes - at);
            std::memcpy(padded + REACH, in + at, length);
            map_block(padded + REACH, mapped, weights, offset);
            std::memcpy(out + at, mapped, length);
        }
    }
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

// ---- The same two loops, compiled once for each instruction set ----

struct Kernels {
    const char* name;
    void (*recolour)(const uint8_t*, uint8_t*, int64_t, ColourMap, const uint8_t*);
    float (*average_grey)(const uint8_t*, int64_t);
};

#define COMPILE_KERNELS(name, attributes)                                                           \
    attributes void recolour_##name(const uint8_t* in, uint8_t* out, int64_t pixels, ColourMap map, \
                                    const uint8_t* next) {                                          \
        recolour_kernel(in, out, pixels, map, next);                                                \
    }                                                                                               \
    attributes float average_grey_##name(const uint8_t* image, int64_t pixels) {                    \
        return average_grey_kernel(image, pixels);                                                  \
    }                                                                                               \
    constexpr Kernels name{#name, recolour_##name, average_grey_##name};

COMPILE_KERNELS(baseline, )
#ifdef __x86_64__
COMPILE_KERNELS(avx2, __attribute__((target("avx2"))))
COMPILE_KERNELS(avx512, __attribute__((target("avx512bw"))))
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
    kernels().recolour(source, destination, pixels, map, next);
}

float average_grey(const uint8_t* image, int64_t pixels) { return kernels().average_grey(image, pixels); }

const char* instruction_set() { return kernels().name; }

}  // namespace viewdistill
