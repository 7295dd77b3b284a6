// From images to their patches and back. Each shape gets kernels of its own, so that every division is by a constant.

template <unsigned H, unsigned W, unsigned C, unsigned K, unsigned S> struct Window {
    static constexpr unsigned HEIGHT = H, WIDTH = W, CHANNELS = C, SIZE = K, STRIDE = S;
    static constexpr unsigned OUT_HEIGHT = (HEIGHT - SIZE) / STRIDE + 1, OUT_WIDTH = (WIDTH - SIZE) / STRIDE + 1;
    static constexpr unsigned POSITIONS = OUT_HEIGHT * OUT_WIDTH, PATCH = SIZE * SIZE * CHANNELS;

    // The pixel that element `col` of the patch in `row` is from.
    __device__ static unsigned pixel(unsigned row, unsigned col) {
        const unsigned position = row % POSITIONS, within = col / CHANNELS;
        return (position / OUT_WIDTH * STRIDE + within / SIZE) * WIDTH + position % OUT_WIDTH * STRIDE + within % SIZE;
    }

    // Sums the patches' gradients into their images', and zeroes those where `maps` is not positive.
    __device__ static void unpatch(Matrix patches, Matrix maps, Matrix gradient) {
        ELEMENT(gradient.rows, HEIGHT * WIDTH * CHANNELS);
        const unsigned x = col / CHANNELS % WIDTH, y = col / CHANNELS / WIDTH;
        float sum = 0.0f;
        for (unsigned down = y % STRIDE; down < SIZE && down <= y; down += STRIDE)
            for (unsigned across = x % STRIDE; across < SIZE && across <= x; across += STRIDE) {
                const unsigned out_y = (y - down) / STRIDE, out_x = (x - across) / STRIDE;
                if (out_y >= OUT_HEIGHT || out_x >= OUT_WIDTH) continue;
                const unsigned patch = row * POSITIONS + out_y * OUT_WIDTH + out_x;
                sum += patches.start[patch * PATCH + (down * SIZE + across) * CHANNELS + col % CHANNELS];
            }
        gradient.at(row, col) = maps.at(row, col) > 0.0f ? sum : 0.0f;
    }
};

// One image in each row.
template <class Shape> struct Maps {
    Matrix maps;

    __device__ float &at(unsigned row, unsigned col) const {
        return maps.at(row / Shape::POSITIONS, Shape::pixel(row, col) * Shape::CHANNELS + col % Shape::CHANNELS);
    }

    __device__ void cut(Matrix patches) const {
        ELEMENT(patches.rows, Shape::PATCH);
        patches.start[thread_number()] = at(row, col);
    }
};

// Images of bytes, each made of the frames that a row of `stacks` lists.
template <class Shape, unsigned DEPTH> struct Frames {
    static constexpr unsigned FRAME = Shape::HEIGHT * Shape::WIDTH * DEPTH;
    Words frames, stacks;
    Matrix rows;
    float scale;

    // `checked(index, end)` gives an index that is below `end`.
    template <class Checked> __device__ const unsigned char &at(unsigned row, unsigned col, Checked checked) const {
        const Count entry = (Count)rows.listed(row / Shape::POSITIONS) * (Shape::CHANNELS / DEPTH) + col % Shape::CHANNELS / DEPTH;
        const Count frame = checked(__float_as_uint(stacks.start[checked(entry, stacks.len)]), 4 * frames.len / FRAME);
        return ((const unsigned char *)frames.start)[frame * FRAME + Shape::pixel(row, col) * DEPTH + col % DEPTH];
    }

    __device__ void cut(Matrix patches) const {
        ELEMENT(patches.rows, Shape::PATCH);
        patches.start[thread_number()] = at(row, col, [](Count index, Count end) { return below(index, end); }) * scale;
    }
};
