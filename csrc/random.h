// The random numbers behind sampling and augmentation.
#pragma once

#include <cstdint>

namespace viewdistill {

// SplitMix64. Its whole state is one integer, which is easy to save, and unlike the distributions of
// <random> it gives the same draws with every standard library.
struct Random {
    uint64_t state;

    uint64_t next() {
        uint64_t z = state += 0x9e3779b97f4a7c15;
        z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
        z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
        return z ^ (z >> 31);
    }

    // A stream that is unrelated to this one, and to its branches with other numbers.
    Random branch(uint64_t number) const {
        const uint64_t scrambled = Random{number}.next();
        return {Random{state ^ scrambled}.next()};
    }

    // Uniform in [0, n). The modulo's bias is n / 2^64, far too small to observe.
    int64_t below(int64_t n) { return static_cast<int64_t>(next() % static_cast<uint64_t>(n)); }

    // Uniform in [1 - spread, 1 + spread).
    double around_one(double spread) {
        const double unit = static_cast<double>(next() >> 11) * 0x1p-53;
        return 1 + spread * (2 * unit - 1);
    }
};

}  // namespace viewdistill
