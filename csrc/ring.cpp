#include "ring.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>
#include <string>

namespace viewdistill {
namespace {

std::set<Ring*> all_rings;  // for the fork handlers
std::mutex all_rings_mutex;

void require_positive(int64_t value, const std::string& name) {
    if (value < 1) throw std::invalid_argument(name + " must be at least 1, got " + std::to_string(value));
}

}  // namespace

// Runs before anything is allocated, and before any sizes are multiplied as integers.
int64_t Ring::checked_nbytes(const Settings& s) {
    require_positive(s.capacity, "capacity");
    require_positive(std::min({s.cameras, s.height, s.width}), "each entry of image_shape");
    require_positive(s.n_step, "n_step");
    require_positive(s.threads, "threads");
    if (!(s.gamma >= 0 && s.gamma <= 1))
        throw std::invalid_argument("gamma must be between 0 and 1, got " + std::to_string(s.gamma));

    double row = s.cameras * (3.0 * s.height * s.width + sizeof(float)) + sizeof(Step) + sizeof(int64_t);
    for (const int64_t width : s.field_widths) row += static_cast<double>(width) * sizeof(float);
    require_memory(s.capacity * row, "a replay buffer of " + std::to_string(s.capacity) + " rows");
    return static_cast<int64_t>(s.capacity * row);
}

Ring::Ring(const Settings& settings, uint64_t seed)
    : settings_(settings),
      nbytes_(checked_nbytes(settings)),
      row_bytes_(settings.cameras * settings.height * settings.width * 3),
      images_per_row_(settings.pad > 0 || settings.jitter > 0 ? settings.cameras : 1),
      image_bytes_(row_bytes_ / images_per_row_),
      augmenter_(settings.cameras * settings.height / images_per_row_, settings.width, settings.pad,
                 settings.jitter),
      frames_(std::make_shared<Pages>(settings.capacity * row_bytes_)),
      mean_greys_(settings.capacity * images_per_row_ * sizeof(float)),
      steps_(settings.capacity * sizeof(Step)),
      random_{seed} {
    for (const int64_t width : settings.field_widths)
        fields_.emplace_back(settings.capacity * width * sizeof(float));

    static const int error = pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
    if (error) throw std::bad_alloc();
    const std::lock_guard lock(all_rings_mutex);
    all_rings.insert(this);
}

Ring::~Ring() {
    const std::lock_guard lock(all_rings_mutex);
    all_rings.erase(this);
}

int64_t Ring::size() const {
    const std::lock_guard lock(mutex_);
    return size_;
}

float* Ring::field(size_t which, int64_t slot) const {
    return fields_[which].as<float>() + slot * settings_.field_widths[which];
}

// ---- Forking ----

// Waits for calls in other threads, or the child would inherit half-written rows and a lock that nobody opens.
void Ring::before_fork() {
    all_rings_mutex.lock();
    for (Ring* ring : all_rings) ring->mutex_.lock();
}

// A child's stream depends on its number, and not on its process id, so that a seed repeats in workers too.
void Ring::after_fork(bool in_child) {
    for (Ring* ring : all_rings) {
        ++ring->forks_;
        if (in_child) ring->random_ = ring->random_.branch(ring->forks_);
        ring->mutex_.unlock();
    }
    all_rings_mutex.unlock();
}

// ---- Adding ----

// Copy on write: if a snapshot still holds the frames, it keeps them and the ring moves to new pages.
void Ring::unshare_frames(int64_t rows_to_keep) {
    if (frames_.use_count() == 1) return;
    const double held_bytes = static_cast<double>(frames_->bytes());
    require_memory(nbytes_ + held_bytes, "overwriting rows while an earlier state_dict() is still held");
    auto own = std::make_shared<Pages>(frames_->bytes());
    std::memcpy(own->as<uint8_t>(), frames(), rows_to_keep * row_bytes_);
    frames_ = std::move(own);
}

// Contrast needs each frame's mean. Taking it once, here, saves a second pass at every sample.
void Ring::measure_frames(int64_t slot, const uint8_t* images) {
    float* means = mean_greys_.as<float>() + slot * images_per_row_;
    for (int64_t image = 0; image < images_per_row_; ++image)
        means[image] = augmenter_.mean_grey(images + image * image_bytes_);
}

void Ring::add(const Rows& rows) {
    const int64_t capacity = settings_.capacity;
    if (rows.count > capacity)
        throw std::invalid_argument("cannot add " + std::to_string(rows.count) +
                                    " rows at once to a buffer of capacity " + std::to_string(capacity));
    if (rows.count == 0) return;
    const std::lock_guard lock(mutex_);
    if (size_ + rows.count > capacity) unshare_frames(size_);

    // With another number of rows there is no telling which env is which. Cutting the open episodes loses one
    // transition each, while a wrong guess would invent one. And an add that fills the ring leaves nothing to
    // follow, while standalone frames follow nothing.
    const bool same_envs = rows.count == static_cast<int64_t>(open_.size());
    if (!same_envs || rows.count == capacity || !rows.reward) open_.assign(rows.count, false);

    for (int64_t i = 0; i < rows.count; ++i) {
        // Links only point to newer rows and the oldest row goes first, so no link is ever left dangling.
        if (!starts_.empty() && starts_.front() == head_) starts_.pop_front();
        if (open_[i]) {
            const int64_t previous = (head_ + capacity - rows.count) % capacity;
            starts_.push_back(previous);
            step(previous).successor = head_;
        }

        uint8_t* stored = frames() + head_ * row_bytes_;
        std::memcpy(stored, rows.images + i * row_bytes_, row_bytes_);
        measure_frames(head_, stored);
        for (size_t f = 0; f < fields_.size(); ++f) {
            const int64_t width = settings_.field_widths[f];
            std::copy_n(rows.fields[f] + i * width, width, field(f, head_));
        }
        open_[i] = rows.goes_on(i);
        step(head_) = {NONE, open_[i] ? rows.reward[i] : 0, rows.is_terminal(i)};

        head_ = (head_ + 1) % capacity;
        size_ = std::min(size_ + 1, capacity);
    }
}

// ---- Sampling ----

// Copies a row's fields to `index` of the batch, and queues its images.
void Ring::gather(int64_t slot, const Batch& batch, int64_t index, std::vector<ImageJob>& jobs) {
    for (size_t f = 0; f < fields_.size(); ++f) {
        const int64_t width = settings_.field_widths[f];
        std::copy_n(field(f, slot), width, batch.fields[f] + index * width);
    }
    for (int64_t image = 0; image < images_per_row_; ++image) {
        const int64_t from = slot * images_per_row_ + image, to = index * images_per_row_ + image;
        jobs.push_back({frames() + from * image_bytes_, batch.images + to * image_bytes_,
                        mean_greys_.as<float>()[from], augmenter_.draw(random_)});
    }
}

void Ring::sample(int64_t count, int64_t consecutive, const Batch& batch) {
    require_positive(consecutive, "consecutive");
    const std::lock_guard lock(mutex_);
    if (size_ == 0) throw std::invalid_argument("cannot sample from an empty buffer");
    std::vector<ImageJob> jobs;
    jobs.reserve(count * images_per_row_);
    int64_t slot = 0;
    for (int64_t i = 0; i < count; ++i) {
        // The oldest row lies right after the newest, so a run wraps around and no row is favoured.
        const bool starts_run = i % consecutive == 0;
        slot = starts_run ? random_.below(size_) : (slot + 1) % size_;
        gather(slot, batch, i, jobs);
    }
    augmenter_.run(jobs, settings_.threads);
}

void Ring::sample_transitions(int64_t count, const Batch& first, const Batch& last, float* reward,
                              float* discount) {
    const std::lock_guard lock(mutex_);
    if (starts_.empty())
        throw std::invalid_argument(
            size_ == 0 ? "cannot sample from an empty buffer"
                       : "the buffer holds no transition: no row has a successor in its episode");
    std::vector<ImageJob> jobs;
    jobs.reserve(2 * count * images_per_row_);
    for (int64_t i = 0; i < count; ++i) {
        int64_t slot = starts_[random_.below(static_cast<int64_t>(starts_.size()))];
        gather(slot, first, i, jobs);

        // An episode's end and the write head look alike: a row without a successor.
        double total = 0, weight = 1;
        for (int64_t taken = 0; taken < settings_.n_step && step(slot).successor != NONE; ++taken) {
            total += weight * step(slot).reward;
            weight *= settings_.gamma;
            slot = step(slot).successor;
        }
        reward[i] = static_cast<float>(total);
        discount[i] = step(slot).terminal ? 0 : static_cast<float>(weight);
        gather(slot, last, i, jobs);
    }
    augmenter_.run(jobs, settings_.threads);
}

// ---- Saving and loading ----

Snapshot Ring::save() const {
    const std::lock_guard lock(mutex_);
    Snapshot snapshot{size_, head_, random_.state, {}, {}, {}, {}, frames_};
    for (size_t f = 0; f < fields_.size(); ++f) snapshot.fields.emplace_back(field(f, 0), field(f, size_));
    for (int64_t slot = 0; slot < size_; ++slot) {
        snapshot.reward.push_back(step(slot).reward);
        snapshot.terminal.push_back(step(slot).terminal);
        snapshot.successor.push_back(step(slot).successor);
    }
    return snapshot;
}

void Ring::load(const Snapshot& snapshot, const uint8_t* saved_frames) {
    const int64_t size = snapshot.size, head = snapshot.head, capacity = settings_.capacity;
    if (size > capacity || head < 0 || head >= capacity || (size < capacity && head != size))
        throw std::invalid_argument("state has " + std::to_string(size) + " rows and head " +
                                    std::to_string(head) + ", which a buffer of capacity " +
                                    std::to_string(capacity) + " cannot have");

    // add() relies on links that point to newer rows, and on starts_ being in order of age.
    const int64_t oldest = size < capacity ? 0 : head;
    std::deque<int64_t> starts;
    for (int64_t order = 0; order < size; ++order) {
        const int64_t slot = (oldest + order) % capacity, successor = snapshot.successor[slot];
        if (successor == NONE) continue;
        if (successor < 0 || successor >= size || (successor + capacity - oldest) % capacity <= order ||
            snapshot.terminal[slot])
            throw std::invalid_argument("state is corrupt: row " + std::to_string(slot) +
                                        " cannot have successor " + std::to_string(successor));
        starts.push_back(slot);
    }

    const std::lock_guard lock(mutex_);
    unshare_frames(0);
    if (size > 0) std::memcpy(frames(), saved_frames, size * row_bytes_);
    for (size_t f = 0; f < fields_.size(); ++f)
        std::copy(snapshot.fields[f].begin(), snapshot.fields[f].end(), field(f, 0));
    for (int64_t slot = 0; slot < size; ++slot) {
        measure_frames(slot, frames() + slot * row_bytes_);
        step(slot) = {snapshot.successor[slot], snapshot.reward[slot], snapshot.terminal[slot] != 0};
    }
    size_ = size;
    head_ = head;
    starts_ = std::move(starts);
    open_.clear();  // the envs that were playing those episodes are gone
    random_.state = snapshot.random_state;
}

}  // namespace viewdistill
