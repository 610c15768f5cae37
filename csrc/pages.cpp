#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

namespace viewdistill {
namespace {

constexpr size_t HUGE_PAGE = 2 << 20;

// Enough for the images and next images of a few buffers that are sampled in turn.
constexpr size_t MAX_SPARE_BATCHES = 8;
constexpr size_t MAX_SPARE_BYTES = 256 << 20;  // of each, so that dropped batches cannot fill the machine
std::vector<std::unique_ptr<Pages>> spare_batches;  // oldest first

double machine_memory() {
    double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
    const auto apply_limit = [&](const std::string& file) {
        double limit;  // a missing file, or the word "max", reads as no number
        if (std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
    };
    // A container or a Slurm job is killed at the limit of its cgroup, or of any cgroup above it.
    apply_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes");  // cgroup v1
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        if (line.rfind("0::/", 0) != 0) continue;  // cgroup v2
        const std::string path = line.substr(3) + "/";
        for (size_t end = 0; end != std::string::npos; end = path.find('/', end + 1))
            apply_limit("/sys/fs/cgroup" + path.substr(0, end) + "/memory.max");
    }
    return bytes;
}

std::string gigabytes(double bytes) {
    char text[64];
    std::snprintf(text, sizeof text, "%.1f GB", bytes / 1e9);
    return text;
}

}  // namespace

void require_memory(double bytes, const std::string& what) {
    static const double available = machine_memory();
    if (bytes > available)
        throw OutOfMemory(what + " needs " + gigabytes(bytes) + ", but this machine has " +
                          gigabytes(available));
}

Pages::Pages(size_t bytes) : bytes_(bytes) {
    const bool huge = bytes >= HUGE_PAGE;
    if (posix_memalign(&data_, huge ? HUGE_PAGE : 64, std::max<size_t>(bytes, 1)) != 0)
        throw OutOfMemory("the system refused to allocate " + gigabytes(static_cast<double>(bytes)));
#ifdef MADV_HUGEPAGE
    // Random reads from gigabytes of 4 kB pages would miss the TLB every time. Only a hint: it may fail.
    if (huge) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Pages::~Pages() { std::free(data_); }

std::unique_ptr<Pages> take_batch_pages(size_t bytes) {
    // Newest first, as those pages are the likeliest to be in cache.
    for (size_t i = spare_batches.size(); i-- > 0;) {
        if (spare_batches[i]->bytes() != bytes) continue;
        auto pages = std::move(spare_batches[i]);
        spare_batches.erase(spare_batches.begin() + i);
        return pages;
    }
    return std::make_unique<Pages>(bytes);
}

void recycle_batch_pages(std::unique_ptr<Pages> pages) {
    if (pages->bytes() > MAX_SPARE_BYTES) return;
    if (spare_batches.size() == MAX_SPARE_BATCHES) spare_batches.erase(spare_batches.begin());
    spare_batches.push_back(std::move(pages));
}

}  // namespace viewdistill
