/* What differs between the double's cuBLAS and NVRTC of CUDA 12 and of 13. It is built with MAJOR defined. */
#include <stdio.h>
#include <string.h>

#include "fake.h"

static _Thread_local const char *log_text = "";

int nvrtcVersion(int *major, int *minor) { return *major = MAJOR, *minor = 0, OK; }
int cublasGetProperty(int which, int *value) { return *value = which == 0 ? MAJOR : 0, OK; }
int nvrtcGetProgramLogSize(char *program, size_t *bytes) { return *bytes = strlen(log_text) + 1, OK; }
int nvrtcGetProgramLog(char *program, char *out) { return strcpy(out, log_text), OK; }

/* 13.0 has dropped the cards before Turing, and 12.0 knows none after Hopper. */
int nvrtcCompileProgram(char *program, int count, const char **options) {
    enum { NVRTC_INVALID_OPTION = 5 };
    int architecture = 90;
    for (int i = 0; i < count; i++) sscanf(options[i], "--gpu-architecture=sm_%d", &architecture);
    const int is_known = MAJOR == 12 ? architecture <= 90 : architecture >= 75;
    log_text = is_known ? "" : "nvrtc: error: invalid value for --gpu-architecture (-arch)";
    return is_known ? OK : NVRTC_INVALID_OPTION;
}
