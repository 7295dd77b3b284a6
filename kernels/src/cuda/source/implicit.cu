// A convolution's three products, which read each patch from its image and never write one.
//
// A reader gives four neighbouring terms of a patch. `weight_col` says which of a filter's weights a term meets.

template <class Images> struct Reader;

template <class Shape> struct Reader<Maps<Shape>> : Maps<Shape> {
    static constexpr bool IS_IN_ORDER = true;
    static constexpr float scale = 1.0f;

    __device__ static unsigned weight_col(unsigned term) { return term; }
    __device__ Quad operator()(unsigned row, unsigned term) const { return *(const Quad *)&this->at(row, term); }
    __device__ void check() const {}
};

// A patch is taken frame by frame, so that its neighbouring terms are neighbouring bytes. TF32 holds a byte exactly, and
// the sum is scaled.
template <class Shape, unsigned DEPTH> struct Reader<Frames<Shape, DEPTH>> : Frames<Shape, DEPTH> {
    static constexpr bool IS_IN_ORDER = false;
    static constexpr bool IS_ALIGNED = (Shape::SIZE * DEPTH | Shape::STRIDE * DEPTH | Shape::WIDTH * DEPTH) % 4 == 0;
    static constexpr unsigned AREA = Shape::SIZE * Shape::SIZE * DEPTH;
    bool has_strayed;

    __device__ static unsigned weight_col(unsigned term) {
        return term % AREA / DEPTH * Shape::CHANNELS + term / AREA * DEPTH + term % DEPTH;
    }

    __device__ Quad operator()(unsigned row, unsigned term) {
        // A trap here would keep the next loads from starting, so `check` has it.
        const auto within = [&](Count index, Count end) { return has_strayed |= index >= end, index < end ? index : 0; };
        const auto byte = [&](unsigned i) { return &this->at(row, weight_col(lesser(term + i, Shape::PATCH - 1)), within); };
        const unsigned word = IS_ALIGNED ? *(const unsigned *)byte(0) : 0;
        Quad quad;
#pragma unroll
        for (unsigned i = 0; i < 4; i++) quad.at[i] = IS_ALIGNED ? word >> 8 * i & 255 : *byte(i);
        return quad;
    }

    __device__ void check() const {
        if (has_strayed) __trap();
    }
};

template <class Shape, unsigned FILTERS> struct Implicit {
    static constexpr unsigned PATCH = Shape::PATCH, TERMS = (PATCH + 3) / 4 * 4;
    static constexpr unsigned CHANNELS = Shape::CHANNELS, SIZE = Shape::SIZE, STRIDE = Shape::STRIDE;

    // The bias follows the weights.
    template <class Images> __device__ static void convolve(Images given, const float *weight, Matrix y) {
        Reader<Images> images{given};
        const auto filters = [&](unsigned filter, unsigned term) {
            if (images.IS_IN_ORDER) return *(const Quad *)&weight[filter * PATCH + term];
            Quad quad;
#pragma unroll
            for (unsigned i = 0; i < 4; i++) quad.at[i] = term + i < PATCH ? weight[filter * PATCH + images.weight_col(term + i)] : 0.0f;
            return quad;
        };
        tile_product<FILTERS, true, true>(y.rows, images, filters, 0, TERMS, [&](unsigned row, unsigned filter, Quad sums) {
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                const float sum = sums.at[i] * images.scale + weight[FILTERS * PATCH + filter + i];
                sums.at[i] = sum < 0.0f ? 0.0f : sum;
            }
            *(Quad *)&y.at(row, filter) = sums;
        });
        images.check();
    }

    // The grid's last axis shares out the positions. Each share leaves its sums as `[term][filter]`.
    template <class Images> __device__ static void share_gradient(Images given, Matrix dy, float *shares) {
        Reader<Images> images{given};
        const auto patches = [&](unsigned term, unsigned row) { return images(row, term); };
        const auto gradients = [&](unsigned filter, unsigned row) { return *(const Quad *)&dy.at(row, filter); };
        const unsigned first = (Count)dy.rows * blockIdx.z / gridDim.z, end = (Count)dy.rows * (blockIdx.z + 1) / gridDim.z;
        tile_product<FILTERS, false, false>(TERMS, patches, gradients, first, end, [&](unsigned term, unsigned filter, Quad sums) {
            if (term < PATCH) *(Quad *)&shares[((Count)blockIdx.z * PATCH + term) * FILTERS + filter] = sums;
        });
        images.check();
    }

    template <class Images> __device__ static void join_gradient(Images given, const float *shares, unsigned count, float *weight) {
        const Reader<Images> images{given};
        ELEMENT(PATCH, FILTERS);
        float sum = 0.0f;
#pragma unroll 8
        for (unsigned share = 0; share < count; share++) sum += shares[(Count)share * PATCH * FILTERS + thread_number()];
        weight[col * PATCH + images.weight_col(row)] += sum * images.scale;
    }

    // The pixels of a square of side STRIDE lie under the same positions, so a row is one such square, and a column one of
    // its pixels' channels. A term is one filter at one of those positions.
    __device__ static void map_gradient(const float *weight, Matrix dy, Matrix maps, Matrix dx) {
        constexpr unsigned ACROSS = (Shape::WIDTH + STRIDE - 1) / STRIDE, SQUARES = (Shape::HEIGHT + STRIDE - 1) / STRIDE * ACROSS;
        constexpr unsigned REACH = (SIZE + STRIDE - 1) / STRIDE;
        const auto gradients = [&](unsigned row, unsigned term) {
            const unsigned y = row % SQUARES / ACROSS - term / FILTERS / REACH, x = row % ACROSS - term / FILTERS % REACH;
            if (y >= Shape::OUT_HEIGHT || x >= Shape::OUT_WIDTH) return Quad{};
            return *(const Quad *)&dy.at(row / SQUARES * Shape::POSITIONS + y * Shape::OUT_WIDTH + x, term % FILTERS);
        };
        const auto filters = [&](unsigned col, unsigned term) {
            const unsigned y = col / CHANNELS / STRIDE + term / FILTERS / REACH * STRIDE;
            const unsigned x = col / CHANNELS % STRIDE + term / FILTERS % REACH * STRIDE;
            if (y >= SIZE || x >= SIZE) return Quad{};
            return *(const Quad *)&weight[term % FILTERS * PATCH + (y * SIZE + x) * CHANNELS + col % CHANNELS];
        };
        const auto finish = [&](unsigned row, unsigned col, Quad sums) {
            const unsigned y = row % SQUARES / ACROSS * STRIDE + col / CHANNELS / STRIDE, x = row % ACROSS * STRIDE + col / CHANNELS % STRIDE;
            if (y >= Shape::HEIGHT || x >= Shape::WIDTH) return;
            const unsigned element = (y * Shape::WIDTH + x) * CHANNELS + col % CHANNELS;
            const Quad gates = *(const Quad *)&maps.at(row / SQUARES, element);
#pragma unroll
            for (unsigned i = 0; i < 4; i++) sums.at[i] = gates.at[i] > 0.0f ? sums.at[i] : 0.0f;
            *(Quad *)&dx.at(row / SQUARES, element) = sums;
        };
        tile_product<STRIDE * STRIDE * CHANNELS, true, false>(dx.rows * SQUARES, gradients, filters, 0, REACH * REACH * FILTERS, finish);
    }
};
