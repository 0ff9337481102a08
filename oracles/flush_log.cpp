// Linked into llama.cpp's programs. They print from a thread of their own and exit without waiting
// for it, so on a busy machine they lose their last lines, which hold the results.

#include <cstdlib>

// Weak, since not every program has this log.
struct common_log;
[[gnu::weak]] common_log *common_log_main();
[[gnu::weak]] void common_log_flush(common_log *);

[[gnu::constructor]] static void flush_at_exit() {
    if (common_log_flush) std::atexit([] { common_log_flush(common_log_main()); });
}
