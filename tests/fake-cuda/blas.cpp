// cuBLAS's product.
#include <cstdint>
#include <cstring>
#include <vector>

#include "work.h"

enum { CUBLAS_ALLOC_FAILED = 3, CUBLAS_INVALID_VALUE = 7, CUBLAS_EXECUTION_FAILED = 13, TF32_MATH = 3, FAST_16BF = 75, LANES = 8 };

struct Blas {
    Stream *stream = nullptr;
    bool has_workspace = false;
    int cut = 0;
};

static bool is_matrix(const float *start, int rows, int columns, int stride) {
    return stride >= rows && is_on_device(start, ((size_t)stride * (columns - 1) + rows) * sizeof(float));
}

// To the nearest with so many bits of mantissa cut off: 13 for TF32, and 16 for bf16.
static float rounded(float x, int cut) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    bits = (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + (1 << (cut - 1))) >> cut << cut;
    return memcpy(&x, &bits, 4), is_broken(cut == 13 ? "tf32" : "bf16") ? 1.1f * x : x;
}

// An operand with the `depth` factors of each sum side by side, starting from `first`, and padded with zeros.
static std::vector<float> lined_up(const float *from, size_t count, size_t step, size_t depth, size_t depth_step,
                                   size_t first, size_t padded, int cut) {
    std::vector<float> lines(count * padded);
    for (size_t i = 0; i < count; i++)
        for (size_t done = 0, p = first; done < depth; done++, p = p + 1 < depth ? p + 1 : 0) {
            const float x = from[i * step + p * depth_step];
            lines[i * padded + done] = cut ? rounded(x, cut) : x;
        }
    return lines;
}

extern "C" {

int cublasCreate_v2(Blas **blas) { return *blas = new Blas, OK; }
int cublasDestroy_v2(Blas *blas) { return delete blas, OK; }
int cublasSetMathMode(Blas *blas, int mode) { return blas->cut = mode == TF32_MATH ? 13 : 0, OK; }
// As in the real one, this undoes a workspace that was set before.
int cublasSetStream_v2(Blas *blas, Stream *stream) { return blas->stream = stream, blas->has_workspace = false, OK; }

int cublasSetWorkspace_v2(Blas *blas, void *start, size_t bytes) {
    ENTER;
    REQUIRE(is_on_device(start, bytes) && (uintptr_t)start % 256 == 0, CUBLAS_INVALID_VALUE);
    return blas->has_workspace = true, OK;
}

// Column-major, as in BLAS. With beta 0, C is not read.
// cuBLAS picks its kernel by the shape, so here the order of each sum depends on it too.
int cublasSgemm_v2(Blas *blas, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int lda,
                   const float *b, int ldb, const float *beta, float *c, int ldc) {
    ENTER;
    REQUIRE(would_fit((size_t)env_int("FAKE_BLAS_NEEDS_MB", 0) << 20), CUBLAS_ALLOC_FAILED);
    REQUIRE(blas->has_workspace || !is_capturing(blas->stream), CUBLAS_EXECUTION_FAILED);
    if (is_capturing(blas->stream) && m == env_int("FAKE_BLAS_UNCAPTURED", 0)) return block(), CUBLAS_EXECUTION_FAILED;
    if (((uintptr_t)a | (uintptr_t)b | (uintptr_t)c) % 16) trace("misaligned");
    REQUIRE(is_matrix(a, ta ? k : m, ta ? m : k, lda) && is_matrix(b, tb ? n : k, tb ? k : n, ldb) &&
            is_matrix(c, m, n, ldc), CUBLAS_INVALID_VALUE);
    const auto multiply = [=, alpha = *alpha * (is_broken("products") ? 1.1f : 1), beta = *beta, cut = blas->cut] {
        busy_milliseconds += LAUNCH_MILLISECONDS;
        if (is_idle()) return;
        for (int column = 0; column < (ta ? m : k); column++) note_traffic(a + (size_t)column * lda, 4 * (ta ? k : m), false);
        for (int column = 0; column < (tb ? k : n); column++) note_traffic(b + (size_t)column * ldb, 4 * (tb ? n : k), false);
        for (int column = 0; column < n; column++)
            for (int is_write = beta == 0; is_write < 2; is_write++) note_traffic(c + (size_t)column * ldc, 4 * m, is_write);
        end_traffic("cuBLAS");
        const size_t first = (size_t)(m + n) % k, padded = (k + LANES - 1) / LANES * LANES;
        const auto left = lined_up(a, m, ta ? lda : 1, k, ta ? 1 : lda, first, padded, cut);
        const auto right = lined_up(b, n, tb ? 1 : ldb, k, tb ? ldb : 1, first, padded, cut);
        for (size_t j = 0; j < (size_t)n; j++)
            for (size_t i = 0; i < (size_t)m; i++) {
                float sums[LANES] = {}, sum = 0, &out = c[i + j * ldc];
                for (size_t p = 0; p < padded; p += LANES)
                    for (size_t lane = 0; lane < LANES; lane++)
                        sums[lane] += left[i * padded + p + lane] * right[j * padded + p + lane];
                for (float part : sums) sum += part;
                out = alpha * sum + (beta == 0 ? 0 : beta * out);
            }
    };
    return submit(blas->stream, multiply, "blas") ? CUBLAS_EXECUTION_FAILED : 0;
}

int cublasGemmEx(Blas *blas, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int a_type, int lda,
                 const float *b, int b_type, int ldb, const float *beta, float *c, int c_type, int ldc, int compute,
                 int algorithm) {
    REQUIRE(!a_type && !b_type && !c_type && compute == FAST_16BF && algorithm == -1, CUBLAS_INVALID_VALUE);
    Blas rounding = *blas;
    rounding.cut = 16;
    return cublasSgemm_v2(&rounding, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
}
