// NumPy arrays at the border: checking those that come in, and allocating those that go out.
#pragma once

#include <pybind11/numpy.h>

#include <string>
#include <vector>

#include "pages.h"

namespace viewdistill {

namespace py = pybind11;

using Shape = std::vector<py::ssize_t>;
constexpr py::ssize_t ANY = -1;  // in an expected shape

// Converting to this copies an array only if it is strided, misaligned or of another dtype.
template <class T>
using Array =
    py::array_t<T, py::array::c_style | py::array::forcecast | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;

inline std::string describe(const Shape& shape) {
    std::string text;
    for (const py::ssize_t size : shape)
        text += (text.empty() ? "" : ", ") + (size == ANY ? "any" : std::to_string(size));
    return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

// `value` as a contiguous array. Its dtype must be T, or of a NumPy kind in `castable` ("f" for any float).
// Images allow no cast, which would turn floats in [0, 1] into black frames without a word.
template <class T>
Array<T> checked(py::handle value, const std::string& name, const Shape& expected,
                 const std::string& castable = "") {
    const py::array array = py::array::ensure(value);
    if (!array) throw py::type_error(name + " must be an array, got " + Py_TYPE(value.ptr())->tp_name);
    const py::dtype dtype = py::dtype::of<T>();
    if (!array.dtype().equal(dtype) && castable.find(array.dtype().kind()) == std::string::npos)
        throw py::type_error(name + " must have dtype " + std::string(py::str(dtype)) + ", got " +
                             std::string(py::str(array.dtype())));

    const Shape shape(array.shape(), array.shape() + array.ndim());
    bool matches = shape.size() == expected.size();
    for (size_t i = 0; matches && i < shape.size(); ++i)
        matches = expected[i] == ANY || expected[i] == shape[i];
    if (!matches)
        throw py::value_error(name + " must have shape " + describe(expected) + ", got " + describe(shape));
    require_memory(static_cast<double>(array.size()) * sizeof(T), name);  // a broadcast view may be vast
    return Array<T>(array);
}

// An uninitialised image array. Its pages are recycled only when the last array or tensor on them is gone.
// The caller has checked that it fits in memory.
inline Array<uint8_t> new_images(const Shape& shape) {
    size_t bytes = 1;
    for (const py::ssize_t size : shape) bytes *= size;
    auto pages = take_batch_pages(bytes);
    const py::capsule owner(pages.get(), [](void* dropped) {
        recycle_batch_pages(std::unique_ptr<Pages>(static_cast<Pages*>(dropped)));
    });
    return Array<uint8_t>(shape, pages.release()->as<uint8_t>(), owner);
}

// An array on `pages`, which shares in owning them.
inline Array<uint8_t> view_of(const std::shared_ptr<Pages>& pages, const Shape& shape) {
    using Share = std::shared_ptr<Pages>;
    const py::capsule owner(new Share(pages), [](void* dropped) { delete static_cast<Share*>(dropped); });
    return Array<uint8_t>(shape, pages->as<uint8_t>(), owner);
}

}  // namespace viewdistill
