// What the parts of the double that do work share. One lock covers them all.
#include <functional>
#include <mutex>

#include "fake.h"

struct Stream;
using Work = std::function<void()>;

extern std::mutex everything;
// Set by a kernel that traps. It spoils every later call, as on a card.
extern int sticky_error;
// The card's clock, on which each launch or product takes the same time.
extern double busy_milliseconds;
constexpr double LAUNCH_MILLISECONDS = 0.003;

#define ENTER                                \
    REQUIRE(has_context(), INVALID_CONTEXT); \
    const std::lock_guard held(everything);  \
    REQUIRE(!sticky_error, sticky_error)
#define TRY(call) do { if (int error = (call)) return error; } while (0)

bool is_broken(const char *fault);
bool is_idle();
// For FAKE_GPU_TRAFFIC: an access of the work in hand, and that work's end.
void note_traffic(const void *start, size_t bytes, bool is_write);
void end_traffic(const char *name);
void trace(const char *call, long number = -1);

bool is_capturing(Stream *stream);
// Queues the work, or adds it to the stream's capture.
int submit(Stream *stream, Work work, const char *call, long number = -1);
// For a call that stops the host. It is refused on a thread that is capturing.
int block();
// The same, and runs all that the stream has been given or, with none, all that any has.
int finish(Stream *stream);

bool is_on_device(const void *start, size_t bytes);
bool would_fit(size_t bytes);
