/* Memory, kernels, NVRTC and cuBLAS, all computed on the host, at once.
 * Fresh memory is full of NaN, and copies and products are bounds-checked. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

typedef struct Block { struct Block *next; char *start; size_t bytes; } Block;
static Block *blocks;
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int on_device(const void *start, size_t bytes) {
    const char *at = start;
    int found = bytes == 0;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b && !found; b = b->next)
        found = at >= b->start && at + bytes <= b->start + b->bytes;
    pthread_mutex_unlock(&lock);
    return found;
}

static int would_fit(size_t bytes) {
    return used + bytes <= memory_left_by_others() && used + bytes <= (size_t)env_int("FAKE_GPU_USABLE_MB", 1 << 30) << 20;
}

int cuMemAlloc_v2(void **start, size_t bytes) {
    REQUIRE(has_context(), INVALID_CONTEXT);
    REQUIRE(bytes > 0, INVALID_VALUE);
    pthread_mutex_lock(&lock);
    int fits = would_fit(bytes);
    if (fits) {
        Block *b = malloc(sizeof *b);
        *b = (Block){blocks, memset(malloc(bytes), 0xff, bytes), bytes};
        blocks = b, used += bytes, *start = b->start;
    }
    pthread_mutex_unlock(&lock);
    return fits ? OK : OUT_OF_MEMORY;
}

int cuMemFree_v2(void *start) {
    pthread_mutex_lock(&lock);
    Block **link = &blocks;
    while (*link && (*link)->start != start) link = &(*link)->next;
    Block *b = *link;
    if (b) *link = b->next, used -= b->bytes;
    pthread_mutex_unlock(&lock);
    REQUIRE(b, INVALID_VALUE);
    free(b->start), free(b);
    return OK;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE(has_context(), INVALID_CONTEXT);
    *total_bytes = memory_total(), *free_bytes = memory_left_by_others() - used;
    return OK;
}

static int copy(void *to, const void *from, size_t bytes, int in_bounds) {
    REQUIRE(has_context(), INVALID_CONTEXT);
    REQUIRE(in_bounds, INVALID_VALUE);
    memmove(to, from, bytes);
    return OK;
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n, void *stream) { return copy(to, from, n, on_device(to, n)); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t n, void *stream) { return copy(to, from, n, on_device(from, n)); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t n, void *stream) {
    return copy(to, from, n, on_device(to, n) && on_device(from, n));
}

int cuMemsetD8Async(void *to, unsigned char value, size_t n, void *stream) {
    REQUIRE(on_device(to, n), INVALID_VALUE);
    memset(to, value, n);
    return OK;
}

int cuMemHostAlloc(void **start, size_t n, unsigned flags) { return (*start = malloc(n)) ? OK : OUT_OF_MEMORY; }
int cuMemFreeHost(void *start) { return free(start), OK; }

/* Work is done when it is asked for, so there is never anything to wait for. */
#define HANDLE(name) int name(void **handle) { return *handle = &lock, OK; }
#define NOTHING(name) int name(void) { return OK; }
HANDLE(cuStreamCreate) HANDLE(cuEventCreate) HANDLE(cublasCreate_v2)
NOTHING(cuStreamDestroy_v2) NOTHING(cuStreamSynchronize) NOTHING(cuStreamWaitEvent) NOTHING(cuCtxSynchronize)
NOTHING(cuEventDestroy_v2) NOTHING(cuEventRecord) NOTHING(cuEventSynchronize) NOTHING(cuModuleUnload)
NOTHING(cublasDestroy_v2) NOTHING(cublasSetStream_v2) NOTHING(cublasSetMathMode)

/* "Compiled" code is the source itself; loading it builds it as C++. */
int nvrtcCreateProgram(char **program, const char *source) { return *program = strdup(source), OK; }
int nvrtcDestroyProgram(char **program) { return free(*program), OK; }
int nvrtcGetPTXSize(char *program, size_t *bytes) { return *bytes = strlen(program) + 1, OK; }
int nvrtcGetPTX(char *program, char *out) { return strcpy(out, program), OK; }
int nvrtcGetCUBINSize(char *program, size_t *bytes) { return nvrtcGetPTXSize(program, bytes); }
int nvrtcGetCUBIN(char *program, char *out) { return nvrtcGetPTX(program, out); }

int cuModuleLoadData(void **module, const char *source) {
    REQUIRE(has_context(), INVALID_CONTEXT);
    char folder[] = "/tmp/fake-cuda-XXXXXX", library[64], command[4096], name[128];
    REQUIRE(mkdtemp(folder), INVALID_PTX);
    snprintf(library, sizeof library, "%s/kernels.so", folder);
    snprintf(command, sizeof command, "c++ -std=c++17 -O2 -shared -fPIC -include '%s' -xc++ - -o %s", SHIM, library);
    FILE *compiler = popen(command, "w");
    fputs(source, compiler);
    for (const char *at = source; (at = strstr(at, "__global__")); at++)
        if (sscanf(at, "__global__ void %127[A-Za-z0-9_]", name) == 1) fprintf(compiler, "\nEXPORT(%s)", name);
    *module = pclose(compiler) == 0 ? dlopen(library, RTLD_NOW) : NULL;
    remove(library), remove(folder);
    return *module ? OK : INVALID_PTX;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    char symbol[160];
    snprintf(symbol, sizeof symbol, "launch_%s", name);
    return (*function = dlsym(module, symbol)) ? OK : NOT_FOUND;
}

int cuLaunchKernel(void (*launch)(const unsigned *, void **), unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void *stream, void **arguments, void **extra) {
    REQUIRE(has_context(), INVALID_CONTEXT);
    REQUIRE(gx && gy && gz && bx && by && bz && gy <= 65535 && gz <= 65535 && bx * by * bz <= 1024, INVALID_VALUE);
    launch((unsigned[]){gx, gy, gz, bx, by, bz}, arguments);
    return OK;
}

static int is_matrix(const float *start, int rows, int columns, int stride) {
    return stride >= rows && on_device(start, ((size_t)stride * (columns - 1) + rows) * sizeof(float));
}

/* Column-major, as in BLAS. With beta 0, C is not read.
 * cuBLAS picks its kernel by the shape, so here the order of each sum depends on it too. */
int cublasSgemm_v2(void *handle, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int lda,
                   const float *b, int ldb, const float *beta, float *c, int ldc) {
    enum { CUBLAS_ALLOC_FAILED = 3, CUBLAS_INVALID_VALUE = 7 };
    REQUIRE(would_fit((size_t)env_int("FAKE_BLAS_NEEDS_MB", 0) << 20), CUBLAS_ALLOC_FAILED);
    size_t first = (size_t)(m + n) % k;
    REQUIRE(is_matrix(a, ta ? k : m, ta ? m : k, lda) && is_matrix(b, tb ? n : k, tb ? k : n, ldb) &&
            is_matrix(c, m, n, ldc), CUBLAS_INVALID_VALUE);
    for (size_t j = 0; j < (size_t)n; j++)
        for (size_t i = 0; i < (size_t)m; i++) {
            float sum = 0, *out = &c[i + j * ldc];
            for (size_t done = 0, p = first; done < (size_t)k; done++, p = p + 1 < (size_t)k ? p + 1 : 0)
                sum += a[ta ? p + i * lda : i + p * lda] * b[tb ? j + p * ldb : p + j * ldb];
            *out = *alpha * sum + (*beta == 0 ? 0 : *beta * *out);
        }
    return OK;
}
