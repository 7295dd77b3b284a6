// Running a launch: its blocks in a shuffled order, and each block's warps in a shuffled order between barriers.
#include <algorithm>
#include <numeric>
#include <utility>

#include "accesses.h"

// Lanes of a warp that are at the same instruction.
struct Path {
    u32 place;
    Mask lanes;
    bool is_waiting;
};

struct Running : Warp {
    std::vector<Path> paths;
    Mask alive;

    void add(u32 place, Mask lanes) {
        if (!lanes) return;
        for (Path &path : paths)
            if (path.place == place) return path.lanes |= lanes, void(path.is_waiting = false);
        paths.push_back({place, lanes, false});
    }

    // Until the path divides, waits or ends, or gets to `meeting`, where another path is.
    void follow(u32 &place, Mask lanes, u32 meeting) {
        for (; place < meeting; place++) {
            const Instruction &own = kernel->code[place];
            const Mask active = own.is_guarded ? lanes & (own.is_guard_negated ? ~where(own.guard) : where(own.guard)) : lanes;
            if (!active) continue;
            if (!own.has_run) own.has_run = true, cover("ran", *kernel->module, own.line);
            if (own.flow == Flow::ON) own.effect(*this, own, active);
            else if (own.flow == Flow::BRANCH && active == lanes) place = own.target - 1;
            else if (own.flow == Flow::BRANCH) return add(own.target, active), add(place + 1, lanes & ~active);
            else if (own.flow == Flow::EXIT) {
                alive &= ~active;
                for (Path &path : paths) path.is_waiting = false;
                return add(place + 1, lanes & ~active);
            } else if (own.flow == Flow::WITH_WARP && !(members(own, active) & alive & ~active))
                for (Mask left = active; left; left &= ~members(own, left)) own.effect(*this, own, members(own, left) & active);
            else return add(place + 1, lanes & ~active), paths.push_back({place, active, true});
        }
        add(place, lanes);
    }

    Mask members(const Instruction &own, Mask lanes) {
        const Mask named = get(own.operands.back(), __builtin_ctz(lanes));
        if (!(named & lanes & -lanes)) throw Fault{"a lane is not in the mask that it names"};
        return named;
    }

    // Until all its lanes have ended, or are at one barrier. The earliest path goes first, so that paths meet again.
    void run() {
        u32 place = 0;
        try {
            for (;;) {
                std::sort(paths.begin(), paths.end(), [](Path a, Path b) { return a.place < b.place; });
                const auto first = std::find_if(paths.begin(), paths.end(), [](Path path) { return !path.is_waiting; });
                if (first == paths.end()) break;
                const Mask lanes = first->lanes;
                place = first->place;
                const auto later = paths.erase(first);
                follow(place, lanes, later == paths.end() ? ~0u : std::max(later->place, place + 1));
                for (size_t i = 0; i + 1 < paths.size() && paths.back().is_waiting; i++)
                    if (const Path last = paths.back(); paths[i].place == last.place) paths.pop_back(), add(last.place, last.lanes);
            }
            if (paths.size() > 1 || (paths.size() == 1 && kernel->code[paths[0].place].flow != Flow::BARRIER))
                place = paths[0].place, throw Fault{"a warp's lanes wait at different places"};
        } catch (const Fault &fault) {
            const u32 line = kernel->code[place].line;
            throw Fault{fault.what + ", at: " + (line ? kernel->module->lines[line - 1] : "an unknown line")};
        }
    }

    void set_special(u32 number, u32 flat, Size size) {
        const u32 values[] = {flat % size.x, flat / size.x % size.y, flat / size.x / size.y};
        for (u32 axis = 0; axis < 3; axis++) std::fill_n(&registers[(3 * number + axis) * WARP], WARP, values[axis]);
    }
};

static std::vector<u32> shuffled(size_t count) {
    static u64 state = 1;
    std::vector<u32> items(count);
    std::iota(items.begin(), items.end(), 0);
    for (size_t left = count; left > 1; left--) {
        state = state * 6364136223846793005 + 1442695040888963407;
        std::swap(items[left - 1], items[(state >> 32) * left >> 32]);
    }
    return items;
}

void run_grid(const Kernel &kernel, Size grid, Size block, const std::vector<u8> &parameters) {
    static Running warps[MOST_THREADS / WARP];
    const u32 threads = block.count(), count = (threads + WARP - 1) / WARP;
    for (u32 number = 0; number < count; number++) {
        Running &warp = warps[number];
        warp.kernel = &kernel, warp.first_thread = number * WARP, warp.registers = kernel.registers;
        EACH_LANE(lane) {
            const u32 thread = warp.first_thread + lane;
            const u32 values[LANE_ID + 1] = {thread % block.x, thread / block.x % block.y, thread / block.x / block.y,
                                             block.x, block.y, block.z, 0, 0, 0, grid.x, grid.y, grid.z, lane};
            for (u32 special = 0; special <= LANE_ID; special++) warp.registers[special * WARP + lane] = values[special];
        }
    }
    make_room(kernel, threads, parameters);
    ordering.begin_launch(threads);
    for (u32 flat : shuffled(grid.count())) {
        ordering.begin_block();
        begin_shared();
        for (u32 number = 0; number < count; number++) {
            Running &warp = warps[number];
            warp.set_special(2, flat, grid);
            warp.alive = ~0u >> (WARP - std::min(WARP, threads - warp.first_thread));
            warp.paths = {{0, warp.alive, false}};
        }
        for (bool is_alive = true; std::exchange(is_alive, false); ordering.pass_barrier())
            for (u32 number : shuffled(count)) {
                Running &warp = warps[number];
                warp.run();
                if (warp.alive) warp.paths[0].place++, warp.paths[0].is_waiting = false, is_alive = true;
            }
    }
}
