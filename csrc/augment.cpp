#include "augment.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <stdexcept>
#include <string>

#include "colour.h"

namespace viewdistill {
namespace {

constexpr int64_t MAX_THREADS = 64;  // a larger request could use up the system's threads

// Brightness scales away from black, contrast from the image's mean grey, and saturation from the pixel's
// own grey. Applied in that order, the three fold into one affine map.
ColourMap fold(const Draw& draw, double mean_grey) {
    const double b = draw.brightness, c = draw.contrast, s = draw.saturation;
    return {b * c * s, b * c * (1 - s), b * (1 - c) * mean_grey};
}

// Copies one column of pixels over another.
void copy_column(const uint8_t* from, uint8_t* to, int64_t rows, int64_t row_bytes) {
    for (int64_t y = 0; y < rows; ++y) std::memcpy(to + y * row_bytes, from + y * row_bytes, 3);
}

}  // namespace

Augmenter::Augmenter(int64_t height, int64_t width, int64_t pad, double jitter)
    : height_(height), width_(width), pad_(pad), jitter_(jitter) {
    if (pad < 0 || pad > INT32_MAX)
        throw std::invalid_argument("pad must be between 0 and 2**31 - 1, got " + std::to_string(pad));
    if (!(jitter >= 0 && jitter <= 1))
        throw std::invalid_argument("jitter must be between 0 and 1, got " + std::to_string(jitter));
}

Draw Augmenter::draw(Random& random) const {
    Draw draw;
    if (pad_ > 0) {
        // A shift past the far edge looks the same as one that just reaches it.
        draw.dy = std::clamp(random.below(2 * pad_ + 1) - pad_, 1 - height_, height_ - 1);
        draw.dx = std::clamp(random.below(2 * pad_ + 1) - pad_, 1 - width_, width_ - 1);
    }
    if (jitter_ > 0) {
        draw.brightness = random.around_one(jitter_);
        draw.contrast = random.around_one(jitter_);
        draw.saturation = random.around_one(jitter_);
    }
    return draw;
}

float Augmenter::mean_grey(const uint8_t* image) const {
    return jitter_ > 0 ? average_grey(image, height_ * width_) : 0;
}

void Augmenter::run_one(const ImageJob& job, const uint8_t* next_source) const {
    const Draw& draw = job.draw;
    const auto output = [&](int64_t y, int64_t x) { return job.destination + 3 * (y * width_ + x); };

    // The output's rows [top, bottom) and columns [left, right) come from inside the source.
    const int64_t top = std::max<int64_t>(0, -draw.dy), bottom = std::min(height_, height_ - draw.dy);
    const int64_t left = std::max<int64_t>(0, -draw.dx), right = std::min(width_, width_ - draw.dx);

    // In flat memory a shift is one constant offset, so that whole rectangle is a single long run, which
    // vectorises far better than short rows. The pixels that wrap around a row's end are repaired below.
    const uint8_t* source = job.source + 3 * ((top + draw.dy) * width_ + left + draw.dx);
    const int64_t pixels = (bottom - top - 1) * width_ + (right - left);
    if (jitter_ > 0) {
        // Measuring only now reads the image from the cache, where the previous job has put it.
        const float mean = job.mean_grey ? *job.mean_grey : mean_grey(job.source);
        recolour(source, output(top, left), pixels, fold(draw, mean), next_source);
    } else {
        prefetch(next_source, 1024);  // a head start; the CPU fetches the rest of a steady stream by itself
        std::memcpy(output(top, left), source, 3 * pixels);
    }

    const int64_t rows = bottom - top, row_bytes = 3 * width_;
    for (int64_t x = 0; x < left; ++x) copy_column(output(top, left), output(top, x), rows, row_bytes);
    for (int64_t x = right; x < width_; ++x)
        copy_column(output(top, right - 1), output(top, x), rows, row_bytes);
    for (int64_t y = 0; y < top; ++y) std::memcpy(output(y, 0), output(top, 0), row_bytes);
    for (int64_t y = bottom; y < height_; ++y) std::memcpy(output(y, 0), output(bottom - 1, 0), row_bytes);
}

void Augmenter::run(const std::vector<ImageJob>& jobs, int64_t threads) const {
    const auto count = static_cast<int64_t>(jobs.size());
    const int64_t shares = std::max<int64_t>(1, std::min({threads, count, MAX_THREADS}));
    const auto run_share = [&](int64_t share) {
        for (int64_t i = count * share / shares; i < count * (share + 1) / shares; ++i)
            run_one(jobs[i], jobs[std::min(i + 1, count - 1)].source);
    };
    // Threads live for one call only: a standing pool would not survive the fork of an env worker.
    std::vector<std::future<void>> others;
    for (int64_t share = 1; share < shares; ++share)
        others.push_back(std::async(std::launch::async, run_share, share));
    run_share(0);
    for (auto& other : others) other.get();
}

}  // namespace viewdistill
