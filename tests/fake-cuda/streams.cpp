// Streams, events and graphs.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "work.h"

using Graph = std::vector<Work>;

enum { BLOCKING_SYNC = 1, NO_TIMING = 2 };

struct Stream {
    std::deque<Work> queue;
    size_t done = 0;
    Graph *capture = nullptr;
    std::thread::id capturer;
    bool is_spoilt = false;

    size_t end() const { return done + queue.size(); }

    void run_to(size_t position) {
        for (; done < position; done++, queue.pop_front())
            if (!sticky_error) queue.front()();
    }
};

// A place in a stream. Streams are never freed, so it stays valid.
struct Event {
    Stream *stream = nullptr;
    size_t position = 0;
    unsigned flags = 0;
    // When the stream got there, for one that keeps time.
    std::shared_ptr<double> time;

    void reach() const {
        if (stream) stream->run_to(position);
    }
};

std::mutex everything;
int sticky_error;
double busy_milliseconds;
static std::vector<Stream *> streams;

bool is_broken(const char *fault) {
    static const char *broken = getenv("FAKE_GPU_BREAK");
    return broken && !strcmp(broken, fault);
}

bool is_idle() {
    static const char *path = getenv("FAKE_GPU_IDLE_FILE");
    static bool was_seen;
    return was_seen || (was_seen = path && access(path, F_OK) == 0);
}

void trace(const char *call, long number) {
    static const char *path = getenv("FAKE_GPU_TRACE");
    static const int file = path && *path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
    if (file >= 0) number < 0 ? dprintf(file, "%s\n", call) : dprintf(file, "%s %ld\n", call, number);
}

bool is_capturing(Stream *stream) { return stream && stream->capture; }

static int refuse_in_capture(Stream *stream) {
    if (!is_capturing(stream)) return OK;
    stream->is_spoilt = true;
    return CAPTURE_UNSUPPORTED;
}

static int refuse_on_capturing_thread() {
    for (Stream *stream : streams)
        if (stream->capturer == std::this_thread::get_id()) TRY(refuse_in_capture(stream));
    return OK;
}

int submit(Stream *stream, Work work, const char *call, long number) {
    if (is_capturing(stream)) {
        REQUIRE(!stream->is_spoilt, CAPTURE_INVALIDATED);
        return stream->capture->push_back(std::move(work)), OK;
    }
    trace(call, number);
    stream ? stream->queue.push_back(std::move(work)) : work();
    return OK;
}

int block() {
    TRY(refuse_on_capturing_thread());
    return trace("sync"), OK;
}

int finish(Stream *only) {
    TRY(block());
    for (Stream *stream : streams) {
        if (only && stream != only) continue;
        TRY(refuse_in_capture(stream));
        stream->run_to(stream->end());
    }
    return sticky_error;
}

extern "C" {

int cuStreamCreate(Stream **stream, unsigned flags) {
    ENTER;
    return streams.push_back(*stream = new Stream), OK;
}

int cuStreamDestroy_v2(Stream *stream) { return OK; }

int cuStreamSynchronize(Stream *stream) {
    ENTER;
    if (!sleeps_in_waits()) trace("spin");
    return finish(stream);
}

int cuEventCreate(Event **event, unsigned flags) { return *event = new Event{nullptr, 0, flags}, OK; }
int cuEventDestroy_v2(Event *event) { return delete event, OK; }

// A real capture may hold events. troupe's have none, so here they are a mistake.
int cuEventRecord(Event *event, Stream *stream) {
    ENTER;
    TRY(refuse_in_capture(stream));
    if (!(event->flags & NO_TIMING))
        stream->queue.push_back([time = event->time = std::make_shared<double>()] { *time = busy_milliseconds; });
    return event->stream = stream, event->position = stream->end(), OK;
}

int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER;
    REQUIRE(start->time && end->time, INVALID_VALUE);
    REQUIRE(end->stream->done >= end->position, NOT_READY);
    return *milliseconds = *end->time - *start->time, OK;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER;
    TRY(refuse_in_capture(stream));
    if (!stream) event->reach();
    else if (!is_broken("waits")) stream->queue.push_back([then = *event] { then.reach(); });
    return OK;
}

int cuEventQuery(Event *event) {
    ENTER;
    TRY(refuse_on_capturing_thread());
    return !event->stream || event->stream->done >= event->position || is_broken("queries") ? OK : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    ENTER;
    TRY(block());
    if (!(event->flags & BLOCKING_SYNC)) trace("spin");
    return event->reach(), sticky_error;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    ENTER;
    REQUIRE(stream && !stream->capture, CAPTURE_UNSUPPORTED);
    stream->capture = new Graph, stream->capturer = std::this_thread::get_id(), stream->is_spoilt = false;
    return OK;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER;
    REQUIRE(is_capturing(stream), INVALID_VALUE);
    *graph = stream->capture, stream->capture = nullptr;
    if (!stream->is_spoilt) return OK;
    return delete *graph, *graph = nullptr, CAPTURE_INVALIDATED;
}

int cuGraphDestroy(Graph *graph) { return delete graph, OK; }

// Launches that are still queued keep it alive.
using Executable = std::shared_ptr<const Graph>;

int cuGraphInstantiateWithFlags(Executable **executable, Graph *graph, unsigned long long flags) {
    ENTER;
    return *executable = new Executable(new Graph(*graph)), OK;
}

int cuGraphExecDestroy(Executable *executable) { return delete executable, OK; }

int cuGraphLaunch(Executable *executable, Stream *stream) {
    ENTER;
    const auto run = [graph = *executable] {
        for (size_t node = 0; node < graph->size() && !sticky_error; node += 1 + is_broken("graphs")) (*graph)[node]();
    };
    return submit(stream, run, "graph", (*executable)->size());
}
}
