# The Python package. `cmake --install --component python` lays it out, for a wheel or for tests.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(zerort_python NB_SUPPRESS_WARNINGS ${sources})
zerort_set_options(zerort_python)
set_target_properties(zerort_python PROPERTIES OUTPUT_NAME _core)
set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(zerort_python PRIVATE ZERORT_VERSION="${PROJECT_VERSION}")
# The engine is linked in, so that the extension is one file.
target_link_libraries(zerort_python PRIVATE zerort_internal)
target_link_options(zerort_python PRIVATE "LINKER:--exclude-libs,ALL")

set(only_on_request COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY zerort DESTINATION . ${only_on_request} PATTERN __pycache__ EXCLUDE)
install(TARGETS zerort_python LIBRARY DESTINATION zerort ${only_on_request})
install(TARGETS zerort_cli RUNTIME DESTINATION zerort/bin ${only_on_request})
