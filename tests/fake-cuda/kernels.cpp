// NVRTC, modules and launches. "Compiled" code is the source itself, and loading it builds it as C++.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "runtime.h"
#include "work.h"

enum { MOST_THREADS = 1024, STACK_BYTES = 64 << 10 };

// Each of a block's threads is a fiber, which runs until it meets a barrier or ends.
struct Fiber {
    jmp_buf place;
    bool is_made, is_done;
};

static Fiber fibers[MOST_THREADS], *running;
static jmp_buf scheduler;
static const Kernel *kernel;
static void *const *arguments;

static void yield() {
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

static void barrier() {
    if (!is_broken("barriers")) yield();
}

static void trap() {
    Dl_info found;
    if (dladdr(kernel, &found)) fprintf(stderr, "%s has trapped\n", found.dli_sname);
    sticky_error = LAUNCH_FAILED, yield();
}

static Runtime runtime = {{}, {}, {}, {}, barrier, trap};

static void work_for_ever() {
    for (;; yield()) kernel->run(arguments), running->is_done = true;
}

static void __attribute__((noinline)) resume(Fiber *fiber) {
    running = fiber;
    if (_setjmp(scheduler)) return;
    if (running->is_made) _longjmp(running->place, 1);
    ucontext_t context;
    getcontext(&context);
    // The odd size keeps the stacks' tops from sharing one set of the cache.
    context.uc_stack = {new char[STACK_BYTES], 0, size_t(STACK_BYTES - (running - fibers) % 64 * 64)};
    running->is_made = true;
    makecontext(&context, work_for_ever, 0), setcontext(&context);
}

static void shuffle(std::vector<unsigned> &items) {
    static unsigned long long state = 1;
    for (size_t left = items.size(); left > 1; left--) {
        state = state * 6364136223846793005 + 1442695040888963407;
        std::swap(items[left - 1], items[(state >> 32) * left >> 32]);
    }
}

static std::vector<unsigned> all_of(Index size) {
    std::vector<unsigned> numbers((size_t)size.x * size.y * size.z);
    for (size_t i = 0; i < numbers.size(); i++) numbers[i] = i;
    return numbers;
}

static Index unflatten(unsigned i, Index size) {
    return i < size.x ? Index{i, 0, 0} : Index{i % size.x, i / size.x % size.y, i / size.x / size.y};
}

static void run_grid() {
    auto blocks = all_of(runtime.grid_size);
    shuffle(blocks);
    for (unsigned block : blocks) {
        runtime.block = unflatten(block, runtime.grid_size);
        for (auto live = all_of(runtime.block_size); !live.empty();) {
            size_t left = 0;
            shuffle(live);
            for (unsigned thread : live) {
                runtime.thread = unflatten(thread, runtime.block_size);
                fibers[thread].is_done = false;
                resume(&fibers[thread]);
                if (sticky_error) return;
                if (!fibers[thread].is_done) live[left++] = thread;
            }
            live.resize(left);
        }
    }
}

// Modules are kept beside the double, since many processes of a test load the same ones.
static void *build(const char *source) {
    const std::string library = FOLDER "/modules/" + std::to_string(std::hash<std::string>()(source)) + ".so";
    if (access(library.c_str(), F_OK) != 0) {
        const std::string partial = library + std::to_string(getpid());
        const std::string command = "c++ -std=c++17 -O2 -march=native -fno-strict-aliasing -shared -fPIC -fvisibility=hidden "
                                    "-include '" FOLDER "/shim.h' -xc++ - -o '" + partial + "'";
        FILE *compiler = popen(command.c_str(), "w");
        fputs(source, compiler);
        char name[128];
        for (const char *at = source; (at = strstr(at, "__global__")); at++)
            if (sscanf(at, "__global__ void %127[A-Za-z0-9_]", name) == 1) fprintf(compiler, "\nEXPORT(%s)", name);
        if (pclose(compiler) == 0) rename(partial.c_str(), library.c_str());
    }
    return dlopen(library.c_str(), RTLD_NOW);
}

extern "C" {

int nvrtcCreateProgram(char **program, const char *source) { return *program = strdup(source), OK; }
int nvrtcDestroyProgram(char **program) { return free(*program), OK; }
int nvrtcGetPTXSize(char *program, size_t *bytes) { return *bytes = strlen(program) + 1, OK; }
int nvrtcGetPTX(char *program, char *out) { return strcpy(out, program), OK; }
int nvrtcGetCUBINSize(char *program, size_t *bytes) { return nvrtcGetPTXSize(program, bytes); }
int nvrtcGetCUBIN(char *program, char *out) { return nvrtcGetPTX(program, out); }

int cuModuleLoadData(void **module, const char *source) {
    ENTER;
    TRY(block());
    REQUIRE(*module = build(source), INVALID_PTX);
    return *(Runtime **)dlsym(*module, "runtime") = &runtime, OK;
}

int cuModuleUnload(void *module) { return OK; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    return (*function = dlsym(module, (std::string("kernel_") + name).c_str())) ? OK : NOT_FOUND;
}

int cuLaunchKernel(const Kernel *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Stream *stream, char **given, void **extra) {
    ENTER;
    REQUIRE(gx && gy && gz && bx && by && bz && gy <= 65535 && gz <= 65535 && bx * by * bz <= MOST_THREADS, INVALID_VALUE);
    // The arguments are copied now, so a graph has them frozen.
    std::vector<std::vector<char>> copies;
    for (const unsigned *size = function->sizes; *size; size++, given++) copies.emplace_back(*given, *given + *size);
    const auto launch = [=] {
        if (is_idle()) return;
        std::vector<void *> places;
        for (const auto &copy : copies) places.push_back((void *)copy.data());
        kernel = function, arguments = places.data();
        runtime.grid_size = {gx, gy, gz}, runtime.block_size = {bx, by, bz};
        run_grid();
    };
    return submit(stream, launch, "launch");
}
}
