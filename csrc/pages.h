// Large allocations: whether they fit, and how to get them without paying for page faults.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <string>

namespace viewdistill {

// A bad_alloc with a message; pybind11 turns it into MemoryError.
struct OutOfMemory : std::bad_alloc {
    explicit OutOfMemory(std::string text) : message(std::move(text)) {}
    const char* what() const noexcept override { return message.c_str(); }
    std::string message;
};

// Throws OutOfMemory, naming `what`, unless the machine has that much memory. The size is a double so that
// an absurd request cannot overflow on its way here.
void require_memory(double bytes, const std::string& what);

// An uninitialised block. The OS backs each page of a large one only once it is written.
class Pages {
public:
    explicit Pages(size_t bytes);
    ~Pages();
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    template <class T>
    T* as() const {
        return static_cast<T*>(data_);
    }
    size_t bytes() const { return bytes_; }

private:
    void* data_;
    size_t bytes_;
};

// Faulting in new pages for a batch takes longer than filling them, so the pages of batches that nobody
// refers to any more are used again. Not thread-safe: the binding calls these with the GIL held.
std::unique_ptr<Pages> take_batch_pages(size_t bytes);
void recycle_batch_pages(std::unique_ptr<Pages> pages);

}  // namespace viewdistill
