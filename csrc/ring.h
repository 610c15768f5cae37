// The replay ring: rows of frames and float fields, linked into episodes. It knows nothing of Python.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "augment.h"
#include "pages.h"
#include "random.h"

namespace viewdistill {

struct Settings {
    int64_t capacity, cameras, height, width;
    std::vector<int64_t> field_widths;
    int64_t n_step;
    double gamma;
    int64_t pad;
    double jitter;
    int64_t threads;
};

// Rows on their way in. Every pointer is to a C-contiguous array with `count` rows.
struct Rows {
    int64_t count;
    const uint8_t* images;
    std::vector<const float*> fields;
    const float* reward;      // null for standalone frames
    const uint8_t* final;     // null for none
    const uint8_t* terminal;  // null for none

    bool is_terminal(int64_t row) const { return terminal && terminal[row]; }
    bool is_final(int64_t row) const { return is_terminal(row) || (final && final[row]); }
    bool goes_on(int64_t row) const { return reward && !is_final(row); }
};

// Where to write sampled rows.
struct Batch {
    uint8_t* images;
    std::vector<float*> fields;
};

// Everything that is needed to restore a ring, in slot order.
struct Snapshot {
    int64_t size, head;
    uint64_t random_state;
    std::vector<std::vector<float>> fields;
    std::vector<float> reward;
    std::vector<uint8_t> terminal;
    std::vector<int64_t> successor;
    std::shared_ptr<Pages> frames;  // set by save(): the ring's own, whose saved rows it will not overwrite
};

// Any thread may call any method: those that touch the rows take turns.
// In a forked child, a ring has the same rows and a random stream of its own.
class Ring {
public:
    Ring(const Settings& settings, uint64_t seed);
    ~Ring();

    // Row i follows row i of the previous call, unless that one was final, either has no reward, or the count
    // has changed.
    void add(const Rows& rows);
    // Draws runs of `consecutive` rows, in the order in which they were stored.
    void sample(int64_t count, int64_t consecutive, const Batch& batch);
    void sample_transitions(int64_t count, const Batch& first, const Batch& last, float* reward,
                            float* discount);

    Snapshot save() const;
    // The caller checks the lengths of the arrays, and this checks their contents before it changes anything.
    void load(const Snapshot& snapshot, const uint8_t* frames);

    int64_t size() const;
    int64_t nbytes() const { return nbytes_; }
    const Settings& settings() const { return settings_; }

private:
    static constexpr int64_t NONE = -1;

    struct Step {
        int64_t successor;  // the slot of the episode's next row, or NONE
        float reward;
        bool terminal;
    };

    static int64_t checked_nbytes(const Settings& settings);
    static void before_fork();
    static void after_fork(bool in_child);
    void unshare_frames(int64_t rows_to_keep);
    void measure_frames(int64_t slot, const uint8_t* images);
    void gather(int64_t slot, const Batch& batch, int64_t index, std::vector<ImageJob>& jobs);
    uint8_t* frames() const { return frames_->as<uint8_t>(); }
    Step& step(int64_t slot) const { return steps_.as<Step>()[slot]; }
    float* field(size_t which, int64_t slot) const;

    const Settings settings_;
    const int64_t nbytes_, row_bytes_;
    // One image for each camera. Without augmentation they count as one tall image, which is faster to copy.
    const int64_t images_per_row_, image_bytes_;
    const Augmenter augmenter_;

    std::shared_ptr<Pages> frames_;  // uint8 (capacity, cameras, height, width, 3)
    Pages mean_greys_;               // float (capacity, images per row)
    Pages steps_;                    // Step (capacity)
    std::deque<Pages> fields_;       // each float (capacity, its width)

    int64_t size_ = 0, head_ = 0;  // head_ is the slot that is written next
    std::deque<int64_t> starts_;   // the slots that have a successor, oldest first
    std::vector<bool> open_;       // for each row of the latest add: does its episode go on?
    Random random_;
    uint64_t forks_ = 0;  // numbers the child processes
    mutable std::mutex mutex_;
};

}  // namespace viewdistill
