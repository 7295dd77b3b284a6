// NVRTC, modules and launches. What the double's NVRTC gives is the source itself, and loading it gets the real one's PTX.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>

#include "ptx.h"
#include "work.h"

void cover(const char *how, const Module &module, u32 line) {
    static const char *path = getenv("FAKE_GPU_COVERAGE");
    static const int file = path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
    if (file >= 0 && line) dprintf(file, "%s %s\n", how, module.lines[line - 1].c_str());
}

static std::string edited(std::string source) {
    const std::string edit = getenv("FAKE_GPU_EDIT") ?: "", old = edit.substr(0, edit.find("=>"));
    const size_t at = old.empty() ? source.npos : source.find(old);
    return at == source.npos ? source : source.replace(at, old.size(), edit.substr(old.size() + 2));
}

// PTX is kept beside the double, since many processes of a test load the same modules.
static std::string ptx_of(const std::string &source) {
    const std::string file = FOLDER "/modules/" + std::to_string(std::hash<std::string>()(source)) + ".ptx";
    if (access(file.c_str(), F_OK) != 0) {
        const std::string partial = file + std::to_string(getpid());
        const std::string command = "LD_LIBRARY_PATH='" FOLDER "/real' '" FOLDER "/to_ptx' libnvrtc.so.13 >'" + partial + "'";
        FILE *compiler = popen(command.c_str(), "w");
        fputs(source.c_str(), compiler);
        if (pclose(compiler) != 0 || rename(partial.c_str(), file.c_str()) != 0) throw Fault{"NVRTC has failed"};
    }
    return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
}

extern "C" {

int nvrtcCreateProgram(char **program, const char *source) { return *program = strdup(source), OK; }
int nvrtcDestroyProgram(char **program) { return free(*program), OK; }
int nvrtcGetCUBINSize(char *program, size_t *bytes) { return *bytes = strlen(program) + 1, OK; }
int nvrtcGetCUBIN(char *program, char *out) { return strcpy(out, program), OK; }

int cuModuleLoadData(Module **loaded, const char *given) {
    ENTER;
    TRY(block());
    auto module = std::make_unique<Module>();
    const std::string source = edited(given);
    std::istringstream lines(source);
    for (std::string line; getline(lines, line);) module->lines.push_back(line.erase(0, line.find_first_not_of(' ')));
    try {
        parse(ptx_of(source), *module);
    } catch (const Fault &fault) {
        return fprintf(stderr, "%s\n", fault.what.c_str()), INVALID_PTX;
    }
    // A printed kernel goes by its name up to its first number.
    for (Kernel &kernel : module->kernels) kernel.is_broken = is_broken(kernel.name.substr(0, kernel.name.find_first_of("0123456789")).c_str());
    return *loaded = module.release(), OK;
}

// Launches that are still queued need it.
int cuModuleUnload(Module *module) { return OK; }

int cuModuleGetFunction(const Kernel **function, Module *module, const char *name) {
    for (const Kernel &kernel : module->kernels)
        if (kernel.name == name) return *function = &kernel, OK;
    return NOT_FOUND;
}

int cuLaunchKernel(const Kernel *kernel, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz, u32 shared, Stream *stream,
                   char **given, void **extra) {
    ENTER;
    const Size grid{gx, gy, gz}, threads{bx, by, bz};
    REQUIRE(grid.count() && gy <= 65535 && gz <= 65535 && threads.count() && threads.count() <= MOST_THREADS && !shared, INVALID_VALUE);
    // The arguments are copied now, so a graph has them frozen.
    std::vector<u8> parameters(kernel->parameter_bytes);
    for (const auto &[offset, bytes] : kernel->parameters) memcpy(&parameters[offset], *given++, bytes);
    const auto launch = [=] {
        const bool is_slow = kernel->name.starts_with(is_broken("fusing") ? "fused_rows" : is_broken("implicit") ? "convolve_" : " ");
        busy_milliseconds += LAUNCH_MILLISECONDS * (is_slow ? 100 : 1);
        try {
            if (!is_idle()) run_grid(*kernel, grid, threads, parameters);
            end_traffic(kernel->name.c_str());
        } catch (const Fault &fault) {
            fprintf(stderr, "in %s, %s\n", kernel->name.c_str(), fault.what.c_str());
            sticky_error = LAUNCH_FAILED;
        }
    };
    return submit(stream, launch, "launch");
}
}
