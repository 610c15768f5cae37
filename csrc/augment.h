// Random shift and colour jitter of uint8 RGB images, in one pass from source to destination.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "random.h"

namespace viewdistill {

// What is done to one image. The defaults change nothing.
struct Draw {
    int64_t dy = 0, dx = 0;  // output (y, x) shows input (y + dy, x + dx), clamped to the image
    double brightness = 1, contrast = 1, saturation = 1;
};

struct ImageJob {
    const uint8_t* source;
    uint8_t* destination;
    std::optional<float> mean_grey;  // of the source, if known: contrast pivots on it
    Draw draw;
};

class Augmenter {
public:
    Augmenter(int64_t height, int64_t width, int64_t pad, double jitter);

    Draw draw(Random& random) const;

    // The value for ImageJob::mean_grey. Without jitter it is never used, so the image is not read.
    float mean_grey(const uint8_t* image) const;

    // The jobs carry their draws, so the result cannot depend on the number of threads.
    void run(const std::vector<ImageJob>& jobs, int64_t threads) const;

private:
    void run_one(const ImageJob& job, const uint8_t* next_source) const;

    int64_t height_, width_, pad_;
    double jitter_;
};

}  // namespace viewdistill
