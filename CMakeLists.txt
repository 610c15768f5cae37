cmake_minimum_required(VERSION 3.18...3.30)
project(viewdistill LANGUAGES CXX)

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# No -march flag: colour.cpp picks its instruction set at run time, so one wheel serves every CPU.
pybind11_add_module(replay NO_EXTRAS csrc/augment.cpp csrc/binding.cpp csrc/colour.cpp csrc/pages.cpp csrc/ring.cpp)
target_compile_features(replay PRIVATE cxx_std_17)
target_compile_options(replay PRIVATE -Wall -Wextra)
target_link_libraries(replay PRIVATE Threads::Threads)

# The package is put together here. A viewdistill/ folder in the checkout would shadow the installed one.
file(WRITE ${PROJECT_BINARY_DIR}/py.typed "")
file(GLOB checkpoints CONFIGURE_DEPENDS checkpoints/*.pt)

install(TARGETS replay LIBRARY DESTINATION viewdistill)
install(FILES csrc/replay.pyi csrc/__init__.py ${PROJECT_BINARY_DIR}/py.typed DESTINATION viewdistill)
install(FILES teacher_sac.py distill_student.py evaluate.py real_robot.py DESTINATION viewdistill)
install(FILES tools/polymetis_bridge.py DESTINATION viewdistill/tools)
install(DIRECTORY objects/cube objects/mug DESTINATION viewdistill/objects)
install(FILES ${checkpoints} DESTINATION viewdistill/checkpoints)
