// Passes along sequences. Each is one launch, whatever their length.

extern "C" __global__ void scan(unsigned length, Matrix terms, Matrix factors, Matrix sums) {
    if (thread_number() >= sums.rows / length) return;
    float sum = 0.0f;
    for (unsigned first = thread_number() * length, row = first + length; row-- > first;)
        sums.at(row, 0) = sum = terms.at(row, 0) + factors.at(row, 0) * sum;
}

extern "C" __global__ void transpose(Matrix from, Matrix to) {
    ELEMENT(to.rows, to.cols);
    to.at(row, col) = from.at(col, row);
}

struct Unrolled {
    Matrix after, before, gates, from_state;
};

__device__ inline float sigmoid(float x) { return 0.5f * tanhf(0.5f * x) + 0.5f; }

// The `n`th part of a row of gates or of a state, for the unit in hand.
#define PART(matrix, n) (matrix).at(row, (n) * size + unit)

// A block takes one sequence. `weight` is transposed, so that neighbouring threads read neighbouring numbers.
extern "C" __global__ void recur(int is_lstm, unsigned length, Matrix weight, const float *bias, Matrix from_input,
                                 Matrix keep, Matrix first, Unrolled kept) {
    const unsigned size = weight.rows, start = blockIdx.x * length;
    for (unsigned i = threadIdx.x; i < first.cols; i += BLOCK) kept.before.at(start, i) = first.at(start, i);
    for (unsigned row = start; row < start + length; row++) {
        __syncthreads();
        for (unsigned gate = threadIdx.x; gate < weight.cols; gate += BLOCK) {
            float sum = bias[gate];
#pragma unroll 8
            for (unsigned k = 0; k < size; k++) sum += kept.before.at(row, k) * weight.at(k, gate);
            kept.from_state.at(row, gate) = sum;
        }
        __syncthreads();
        for (unsigned unit = threadIdx.x; unit < size; unit += BLOCK) {
            const auto sum = [&](unsigned n) { return PART(from_input, n) + PART(kept.from_state, n); };
            const float first_gate = PART(kept.gates, 0) = sigmoid(sum(0));
            const float second_gate = PART(kept.gates, 1) = sigmoid(sum(1));
            if (is_lstm) {
                const float candidate = PART(kept.gates, 2) = tanhf(sum(2));
                const float output = PART(kept.gates, 3) = sigmoid(sum(3));
                const float cell = PART(kept.after, 1) = second_gate * PART(kept.before, 1) + first_gate * candidate;
                PART(kept.after, 0) = output * tanhf(cell);
            } else {
                const float candidate = tanhf(PART(from_input, 2) + first_gate * PART(kept.from_state, 2));
                PART(kept.gates, 2) = candidate;
                PART(kept.after, 0) = candidate + second_gate * (PART(kept.before, 0) - candidate);
            }
            for (unsigned i = unit; i < first.cols && row + 1 < start + length; i += size)
                kept.before.at(row + 1, i) = kept.after.at(row, i) * keep.at(row, 0);
        }
    }
}

extern "C" __global__ void recur_back(int is_lstm, unsigned length, Matrix weight, Matrix output_gradient, Matrix keep,
                                      Unrolled kept, Matrix from_input, Matrix from_state, Matrix all_carried) {
    __shared__ float shares[BLOCK];
    const unsigned size = weight.cols, start = blockIdx.x * length;
    // With fewer units than threads, several threads share each unit's sum over the gates.
    const unsigned width = size < BLOCK ? size : BLOCK, helpers = BLOCK / width, helper = threadIdx.x / width;
    float *carried = &all_carried.at(blockIdx.x, 0);
    for (unsigned row = start + length; row-- > start;) {
        const auto later = [&](unsigned i) { return row + 1 < start + length ? carried[i] * keep.at(row, 0) : 0.0f; };
        for (unsigned unit = threadIdx.x; unit < size; unit += BLOCK) {
            const float dh = later(unit) + output_gradient.at(row, unit);
            if (is_lstm) {
                const float i = PART(kept.gates, 0), f = PART(kept.gates, 1), g = PART(kept.gates, 2);
                const float o = PART(kept.gates, 3), squashed = tanhf(PART(kept.after, 1));
                const float dc = later(size + unit) + dh * o * (1.0f - squashed * squashed);
                PART(from_state, 0) = PART(from_input, 0) = dc * g * i * (1.0f - i);
                PART(from_state, 1) = PART(from_input, 1) = dc * PART(kept.before, 1) * f * (1.0f - f);
                PART(from_state, 2) = PART(from_input, 2) = dc * i * (1.0f - g * g);
                PART(from_state, 3) = PART(from_input, 3) = dh * squashed * o * (1.0f - o);
                carried[unit] = 0.0f;
                carried[size + unit] = dc * f;
            } else {
                const float r = PART(kept.gates, 0), z = PART(kept.gates, 1), n = PART(kept.gates, 2);
                const float dn = dh * (1.0f - z) * (1.0f - n * n);
                PART(from_state, 0) = PART(from_input, 0) = dn * PART(kept.from_state, 2) * r * (1.0f - r);
                PART(from_state, 1) = PART(from_input, 1) = dh * (PART(kept.before, 0) - n) * z * (1.0f - z);
                PART(from_input, 2) = dn;
                PART(from_state, 2) = dn * r;
                carried[unit] = dh * z;
            }
        }
        for (unsigned first_unit = 0; first_unit < size; first_unit += width) {
            const unsigned unit = first_unit + threadIdx.x % width;
            float sum = 0.0f;
            __syncthreads();
            if (helper < helpers && unit < size) {
#pragma unroll 8
                for (unsigned gate = helper; gate < weight.rows; gate += helpers)
                    sum += from_state.at(row, gate) * weight.at(gate, unit);
            }
            shares[threadIdx.x] = sum;
            __syncthreads();
            if (helper > 0 || unit >= size) continue;
            for (unsigned other = 1; other < helpers; other++) sum += shares[other * width + threadIdx.x];
            carried[unit] += sum;
        }
    }
}
