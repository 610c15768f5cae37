// Guards for the places where pybind11's defaults would crash the interpreter, or ignore a call.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <string>

namespace viewdistill {

namespace py = pybind11;

// Releases the GIL for a scope, as py::gil_scoped_release does, but lets Python exit with a thread inside.
class WithoutGil {
public:
    WithoutGil() : thread_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil&) = delete;
    WithoutGil& operator=(const WithoutGil&) = delete;

    ~WithoutGil() {
        try {
            PyEval_RestoreThread(thread_);
        } catch (...) {
            // An exiting Python ends the thread here by unwinding its stack, which would abort the process.
            // So the thread sleeps until the process is gone.
            while (true) pause();
        }
    }

private:
    PyThreadState* thread_;
};

// Whether `object` is an instance of the bound class T on which __init__ has run.
template <class T>
bool is_initialised(py::handle object) {
    const auto* type = py::detail::get_type_info(typeid(T));
    if (!PyObject_TypeCheck(object.ptr(), type->type)) return false;
    auto* instance = reinterpret_cast<py::detail::instance*>(object.ptr());
    return instance->get_value_and_holder(type).holder_constructed();
}

// Finds the `self` of T's methods. The default would hand them uninitialised memory after a bare __new__.
template <class T>
struct InitialisedCaster : py::detail::type_caster_base<T> {
    bool load(py::handle object, bool convert) {
        if (!is_initialised<T>(object)) throw py::type_error("self must be a buffer whose __init__ has run");
        return py::detail::type_caster_base<T>::load(object, convert);
    }
};

// Makes a second __init__ an error. The default returns as if it had applied the new arguments.
template <class T>
void refuse_second_init(py::class_<T>& bound) {
    const py::object init = bound.attr("__init__");
    const auto init_once = [init](py::handle self, const py::args& args, const py::kwargs& kwargs) {
        if (is_initialised<T>(self)) throw py::type_error("__init__ has already run: make a new buffer");
        init(self, *args, **kwargs);
    };
    const std::string signature = py::str(init.attr("__doc__"));
    bound.attr("__init__") = py::cpp_function(init_once, py::is_method(bound), signature.c_str());
}

}  // namespace viewdistill
