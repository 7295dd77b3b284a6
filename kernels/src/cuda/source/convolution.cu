// From images to their patches and back. Each shape gets kernels of its own, so that every division is by a constant.

template <unsigned HEIGHT, unsigned WIDTH, unsigned CHANNELS, unsigned SIZE, unsigned STRIDE> struct Window {
    static constexpr unsigned OUT_HEIGHT = (HEIGHT - SIZE) / STRIDE + 1, OUT_WIDTH = (WIDTH - SIZE) / STRIDE + 1;
    static constexpr unsigned POSITIONS = OUT_HEIGHT * OUT_WIDTH, PATCH = SIZE * SIZE * CHANNELS;

    // The pixel that element `col` of the patch in `row` is from.
    __device__ static unsigned pixel(unsigned row, unsigned col) {
        const unsigned position = row % POSITIONS, within = col / CHANNELS;
        return (position / OUT_WIDTH * STRIDE + within / SIZE) * WIDTH + position % OUT_WIDTH * STRIDE + within % SIZE;
    }

    __device__ static void cut_maps(Matrix maps, Matrix patches) {
        ELEMENT(patches.rows, PATCH);
        patches.start[thread_number()] = maps.at(row / POSITIONS, pixel(row, col) * CHANNELS + col % CHANNELS);
    }

    template <unsigned DEPTH>
    __device__ static void cut_frames(Words frames, Words stacks, Matrix rows, float scale, Matrix patches) {
        ELEMENT(patches.rows, PATCH);
        const Count entry = (Count)rows.listed(row / POSITIONS) * (CHANNELS / DEPTH) + col % CHANNELS / DEPTH;
        const Count frame = __float_as_uint(stacks.start[below(entry, stacks.len)]);
        const Count byte = frame * (HEIGHT * WIDTH * DEPTH) + pixel(row, col) * DEPTH + col % DEPTH;
        patches.start[thread_number()] = ((const unsigned char *)frames.start)[below(byte, 4 * frames.len)] * scale;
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
