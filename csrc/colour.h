// The per-pixel loops, which are where sampling spends its time.
#pragma once

#include <cstdint>

namespace viewdistill {

// Asks for memory to be brought into the cache, without waiting for it. A hint, which never faults.
inline void prefetch(const uint8_t* first, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(first + line);
}

// out = value_gain * (the channel's value) + grey_gain * (its pixel's grey) + offset
struct ColourMap {
    double value_gain, grey_gain, offset;
};

// Maps a run of RGB pixels, saturating at 0 and 255. Source and destination must not overlap.
// The arithmetic is 16-bit fixed point, which fits twice as many values in a vector as float does.
// Meanwhile it fetches as many bytes at `next` into the cache, so that memory and arithmetic overlap.
void recolour(const uint8_t* source, uint8_t* destination, int64_t pixels, ColourMap map,
              const uint8_t* next);

float average_grey(const uint8_t* image, int64_t pixels);

// "avx512", "avx2" or "baseline": the best that this CPU has, or less if VIEWDISTILL_ISA asks for less.
const char* instruction_set();

}  // namespace viewdistill
