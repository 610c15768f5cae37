// The per-pixel loops, which are where sampling spends its time.
#pragma once

#include <cstdint>

namespace viewdistill {

// Brightness b, contrast c and saturation s, applied in that order, fold into one affine map of a channel:
//     out = b c s * value  +  b c (1 - s) * (its pixel's grey)  +  b (1 - c) * (the image's mean grey)
// It is held in 16-bit fixed point, which fits twice as many values in a vector register as float does.
struct ColourMap {
    ColourMap(double brightness, double contrast, double saturation, double mean_grey);

    int16_t value_gain, grey_gain, offset;
};

// Maps a run of RGB pixels, saturating at 0 and 255. Source and destination must not overlap.
void recolour(const uint8_t* source, uint8_t* destination, int64_t pixels, ColourMap map);

float average_grey(const uint8_t* image, int64_t pixels);

// "avx512", "avx2" or "baseline": the best that this CPU has, or less if VIEWDISTILL_ISA asks for less.
const char* instruction_set();

}  // namespace viewdistill
