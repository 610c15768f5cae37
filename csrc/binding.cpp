// The Python module viewdistill.replay; replay.pyi documents it.
// Each function checks and allocates arrays with the GIL held, then releases it for the work. The ring's lock
// is only ever taken without the GIL, so neither lock waits for the other.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <map>
#include <set>

#include "arrays.h"
#include "colour.h"
#include "guards.h"
#include "ring.h"

namespace viewdistill {
namespace {
class ReplayBuffer;
}
}  // namespace viewdistill

template <>
class pybind11::detail::type_caster<viewdistill::ReplayBuffer>
    : public viewdistill::InitialisedCaster<viewdistill::ReplayBuffer> {};

namespace viewdistill {
namespace {

using namespace py::literals;
using Fields = std::map<std::string, int64_t>;  // name -> width; the ring numbers them in this order

Array<uint8_t> augment(const py::object& input, int64_t pad, double jitter, uint64_t seed) {
    const auto images = checked<uint8_t>(input, "images", {ANY, ANY, ANY, 3});
    const int64_t count = images.shape(0), height = images.shape(1), width = images.shape(2);
    if (height == 0 || width == 0) throw py::value_error("images must have a height and width of at least 1");
    const Augmenter augmenter(height, width, pad, jitter);
    require_memory(count * (2 * 3.0 * height * width + sizeof(ImageJob)), "augmenting these images");
    auto result = new_images({count, height, width, 3});
    const uint8_t* source = images.data();
    uint8_t* destination = result.mutable_data();
    {
        const WithoutGil unlocked;
        Random random{seed};
        std::vector<ImageJob> jobs;
        jobs.reserve(count);
        for (int64_t i = 0; i < count; ++i) {
            const int64_t at = i * height * width * 3;
            jobs.push_back({source + at, destination + at, std::nullopt, augmenter.draw(random)});
        }
        augmenter.run(jobs, 1);
    }
    return result;
}

// One NaN in a batch would spread to every weight of a network.
void require_finite(const float* values, int64_t width, const std::string& name, int64_t row) {
    for (int64_t i = 0; i < width; ++i)
        if (!std::isfinite(values[i]))
            throw py::value_error(name + " must be finite as float32, got " + std::to_string(values[i]) +
                                  " in row " + std::to_string(row));
}

class ReplayBuffer {
public:
    ReplayBuffer(const Settings& settings, Fields fields, uint64_t seed)
        : fields_(std::move(fields)), ring_(settings, seed) {}

    static std::unique_ptr<ReplayBuffer> create(int64_t capacity, const Shape& shape, const Fields& fields,
                                                int64_t n_step, double gamma, int64_t pad, double jitter,
                                                uint64_t seed, int64_t threads) {
        if (shape.size() != 4 || shape[3] != 3)
            throw py::value_error("image_shape must be (cameras, height, width, 3), got " + describe(shape));
        const std::set<std::string> reserved{"images", "reward", "discount", "final", "terminal", "self"};
        std::vector<int64_t> widths;
        for (const auto& [name, width] : fields) {
            if (reserved.count(name) || name.rfind("next_", 0) == 0)
                throw py::value_error("the field name '" + name + "' is reserved");
            if (width < 1) throw py::value_error("field '" + name + "' must have a width of at least 1");
            widths.push_back(width);
        }
        const Settings settings{capacity, shape[0], shape[1], shape[2], widths,
                                n_step,   gamma,    pad,      jitter,   threads};
        return std::make_unique<ReplayBuffer>(settings, fields, seed);
    }

    void add(const py::object& input, const py::object& reward, const py::object& final,
             const py::object& terminal, const py::kwargs& given) {
        const auto images = checked<uint8_t>(input, "images", images_shape(ANY));
        const py::ssize_t count = images.shape(0);
        if (reward.is_none() && !(final.is_none() && terminal.is_none()))
            throw py::value_error("final and terminal need a reward: rows without one are standalone frames");
        for (const auto& item : given) {
            const std::string name = py::str(item.first);
            if (!fields_.count(name)) throw py::type_error("this buffer has no field '" + name + "'");
        }

        std::vector<py::object> alive;  // converted copies must outlive the pointers into them
        const auto keep = [&](const auto& array) {
            alive.push_back(array);
            return array.data();
        };
        const auto flags = [&](const py::object& value, const char* name) -> const uint8_t* {
            return value.is_none()
                       ? nullptr
                       : reinterpret_cast<const uint8_t*>(keep(checked<bool>(value, name, {count})));
        };
        Rows rows{count, images.data(), {}, nullptr, flags(final, "final"), flags(terminal, "terminal")};
        if (!reward.is_none()) rows.reward = keep(checked<float>(reward, "reward", {count}, "fiu"));
        for (int64_t row = 0; row < count; ++row)
            if (rows.goes_on(row)) require_finite(rows.reward + row, 1, "reward", row);  // others are ignored
        for (const auto& [name, width] : fields_) {
            if (!given.contains(name)) throw py::type_error("field '" + name + "' is missing");
            const float* values = keep(checked<float>(given[py::str(name)], name, {count, width}, "f"));
            for (int64_t row = 0; row < count; ++row) require_finite(values + row * width, width, name, row);
            rows.fields.push_back(values);
        }
        const WithoutGil unlocked;
        ring_.add(rows);
    }

    py::dict sample(int64_t count, int64_t consecutive) {
        check_batch_size(count, 1);
        py::dict result;
        const Batch batch = new_batch(count, "", result);
        {
            const WithoutGil unlocked;
            ring_.sample(count, consecutive, batch);
        }
        return result;
    }

    py::dict sample_transitions(int64_t count) {
        check_batch_size(count, 2);
        py::dict result;
        const Batch first = new_batch(count, "", result), last = new_batch(count, "next_", result);
        float* reward = new_floats({count}, "reward", result);
        float* discount = new_floats({count}, "discount", result);
        {
            const WithoutGil unlocked;
            ring_.sample_transitions(count, first, last, reward, discount);
        }
        return result;
    }

    py::dict state_dict() const {
        Snapshot saved;
        {
            const WithoutGil unlocked;
            saved = ring_.save();
        }
        const py::ssize_t size = saved.size;
        const auto number = [](int64_t value) { return Array<int64_t>(1, &value); };
        // The frames can be gigabytes, so they are a view. The rest is copied.
        py::dict state("images"_a = view_of(saved.frames, images_shape(size)),
                       "reward"_a = Array<float>(size, saved.reward.data()),
                       "terminal"_a = Array<bool>(size, reinterpret_cast<const bool*>(saved.terminal.data())),
                       "successor"_a = Array<int64_t>(size, saved.successor.data()),
                       "capacity"_a = number(ring_.settings().capacity), "head"_a = number(saved.head),
                       "random_state"_a = number(static_cast<int64_t>(saved.random_state)));
        size_t index = 0;
        for (const auto& [name, width] : fields_)
            state[py::str("fields." + name)] = Array<float>(Shape{size, width}, saved.fields[index++].data());
        return state;
    }

    void load_state_dict(const py::dict& state) {
        const auto unread = state.attr("copy")().cast<py::dict>();
        const auto take = [&](const std::string& key) {
            if (!unread.contains(key)) throw py::value_error("state has no '" + key + "'");
            return unread.attr("pop")(key);
        };
        const auto number = [&](const char* key) { return checked<int64_t>(take(key), key, {1}).at(0); };
        const auto values = [](const auto& array) {
            return std::vector(array.data(), array.data() + array.size());
        };

        const int64_t capacity = number("capacity");
        if (capacity != ring_.settings().capacity)
            throw py::value_error("state is from a buffer of capacity " + std::to_string(capacity) +
                                  ", not " + std::to_string(ring_.settings().capacity));
        const auto images = checked<uint8_t>(take("images"), "images", images_shape(ANY));
        const py::ssize_t size = images.shape(0);
        Snapshot saved;
        saved.size = size;
        saved.head = number("head");
        saved.random_state = static_cast<uint64_t>(number("random_state"));
        saved.reward = values(checked<float>(take("reward"), "reward", {size}));
        saved.terminal = values(Array<uint8_t>(checked<bool>(take("terminal"), "terminal", {size})));
        saved.successor = values(checked<int64_t>(take("successor"), "successor", {size}));
        for (const auto& [name, width] : fields_)
            saved.fields.push_back(values(checked<float>(take("fields." + name), name, {size, width})));
        if (!unread.empty())
            throw py::value_error("state has unexpected entries " + std::string(py::str(py::list(unread))));

        const uint8_t* frames = images.data();
        const WithoutGil unlocked;
        ring_.load(saved, frames);
    }

    int64_t size() const {
        const WithoutGil unlocked;
        return ring_.size();
    }

    int64_t nbytes() const { return ring_.nbytes(); }

private:
    Shape images_shape(py::ssize_t rows) const {
        const Settings& settings = ring_.settings();
        return {rows, settings.cameras, settings.height, settings.width, 3};
    }

    void check_batch_size(int64_t count, int rows_per_sample) const {
        if (count < 1) throw py::value_error("batch_size must be at least 1, got " + std::to_string(count));
        const Settings& settings = ring_.settings();
        const double row_bytes = ring_.nbytes() / settings.capacity + settings.cameras * sizeof(ImageJob);
        require_memory(row_bytes * rows_per_sample * count, "this batch");
    }

    static float* new_floats(const Shape& shape, const std::string& key, py::dict& result) {
        Array<float> array(shape);
        result[py::str(key)] = array;
        return array.mutable_data();
    }

    // Puts new arrays for the images and each field in `result`, and returns their addresses.
    Batch new_batch(int64_t count, const std::string& prefix, py::dict& result) const {
        auto images = new_images(images_shape(count));
        result[py::str(prefix + "images")] = images;
        Batch batch{images.mutable_data(), {}};
        for (const auto& [name, width] : fields_)
            batch.fields.push_back(new_floats({count, width}, prefix + name, result));
        return batch;
    }

    const Fields fields_;
    Ring ring_;
};

// A spawned DataLoader worker gets its dataset by pickle, and would draw the same batches as all the others.
void refuse_copy(py::handle /* self */) {
    throw py::type_error(
        "a ReplayBuffer cannot be pickled or copied: use state_dict() and load_state_dict(), "
        "and start DataLoader workers with multiprocessing_context='fork'");
}

}  // namespace

PYBIND11_MODULE(replay, module) {
    module.doc() = "A replay buffer for uint8 images that augments them as it samples.";
    module.attr("instruction_set") = instruction_set();
    module.def("augment", &augment, "images"_a, py::kw_only(), "pad"_a, "jitter"_a, "seed"_a,
               "Shift and colour-jitter uint8 (N, H, W, 3) images, each with its own draw.");

    py::class_<ReplayBuffer> buffer(module, "ReplayBuffer",
                                    "A ring of rows: camera frames, float fields and a reward.");
    buffer
        .def(py::init(&ReplayBuffer::create), "capacity"_a, py::kw_only(), "image_shape"_a,
             "fields"_a = Fields{}, "n_step"_a = 1, "gamma"_a = 0.99, "pad"_a = 0, "jitter"_a = 0.0,
             "seed"_a = 0, "threads"_a = 1)
        .def("add", &ReplayBuffer::add, "images"_a, py::kw_only(), "reward"_a = py::none(),
             "final"_a = py::none(), "terminal"_a = py::none(),
             "Store one row for each env; row i follows row i of the previous call.")
        .def("sample", &ReplayBuffer::sample, "batch_size"_a, py::kw_only(), "consecutive"_a = 1,
             "Augmented images and fields of uniformly drawn rows, in runs of `consecutive`.")
        .def("sample_transitions", &ReplayBuffer::sample_transitions, "batch_size"_a,
             "Uniformly drawn n-step transitions, with their return and discount.")
        .def("state_dict", &ReplayBuffer::state_dict,
             "The contents as arrays; the images are a view, not a copy.")
        .def("load_state_dict", &ReplayBuffer::load_state_dict, "state"_a,
             "Replace the contents with a saved state.")
        .def("__len__", &ReplayBuffer::size)
        .def("__reduce__", &refuse_copy)
        .def_property_readonly("nbytes", &ReplayBuffer::nbytes,
                               "Bytes of memory that the buffer takes when full.");
    refuse_second_init(buffer);
}

}  // namespace viewdistill
