/* to_ptx LIBNVRTC < source > ptx: the real NVRTC, in a process that has no double in it. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define CALL(name, ...) ((int (*)(void *, ...))dlsym(nvrtc, name))(__VA_ARGS__)

int main(int count, char **arguments) {
    void *nvrtc = dlopen(arguments[1], RTLD_NOW), *program;
    if (!nvrtc) return fprintf(stderr, "the double needs the real NVRTC: %s\n  fix: make venv\n", dlerror()), 1;
    const char *options[] = {"--gpu-architecture=compute_90", "--generate-line-info"};
    char *source = NULL;
    size_t bytes = 0;
    if (getdelim(&source, &bytes, 0, stdin) < 0) return 1;
    CALL("nvrtcCreateProgram", &program, source, "kernels.cu", 0, NULL, NULL);
    const int failure = CALL("nvrtcCompileProgram", program, 2, options);
    CALL(failure ? "nvrtcGetProgramLogSize" : "nvrtcGetPTXSize", program, &bytes);
    char *text = malloc(bytes);
    CALL(failure ? "nvrtcGetProgramLog" : "nvrtcGetPTX", program, text);
    return fputs(text, failure ? stderr : stdout), failure;
}
