#if __has_include(<catch2/catch.hpp>)
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#else
#include <catch2/catch_session.hpp>
#endif

// NOLINTNEXTLINE(bugprone-exception-escape): Catch2's, if it cannot open its output.
int main(int argc, char** argv) { return Catch::Session().run(argc, argv); }
