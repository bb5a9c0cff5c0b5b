// How the warps of few.cu share a block's tiles, and how each gets its own.
#pragma once

#include "linear/products.cuh"
#include "linear/ring.cuh"

// A block's strips, as one line of tiles that is cut into a run for each warp.
template <int Warps>
struct Runs {
    const Packed& matrix;
    u32 first_strip, strips, length;

    DEVICE Runs(const Segment& segment) : matrix(segment.matrix) {
        const u32 block = blockIdx.x - segment.first_block;
        const u32 least = matrix.strips / segment.blocks, longer = matrix.strips % segment.blocks;
        first_strip = block * least + min(block, longer);
        strips = least + (block < longer);
        length = (strips * matrix.strip_tiles + Warps - 1) / Warps;
    }

    DEVICE u32 begin(u32 warp) const { return min(warp * length, strips * matrix.strip_tiles); }
    DEVICE u32 count(u32 warp) const { return begin(warp + 1) - begin(warp); }
    DEVICE const u8* tiles(u32 warp) const { return matrix.tile(first_strip, begin(warp)); }
};

// Each warp loads its tiles straight into registers. This needs no shared memory.
struct DirectFeed {
    static constexpr int warps = 16;
    const u8* tiles;

    DEVICE DirectFeed(const Runs<warps>& runs, u32 warp, u32, u32) : tiles(runs.tiles(warp)) {
        const u32 bytes = min(runs.count(warp), 2) * runs.matrix.tile_bytes;
        if (threadIdx.x % 32 == 0 && bytes > 0) prefetch_weights(tiles, bytes);
    }

    // Hands `use` each of the warp's `count` tiles, with the number that are still to come.
    template <class Tile, class Use>
    DEVICE void each(u32 count, Use use) {
        // Wide tiles have no registers for a second one, and enough under way without it.
        constexpr bool doubled = Tile::bytes <= 1536;
        const u32 lane = threadIdx.x % 32;
        Tile tile, next;
        if (doubled) next.load(InGlobal{tiles}, lane);
#pragma unroll 1
        while (count-- > 0) {
            if (doubled) tile = next; else tile.load(InGlobal{tiles}, lane);
            tiles += Tile::bytes;
            if (doubled && count > 0) next.load(InGlobal{tiles}, lane);
            use(tile, count);
        }
    }
};

// One more warp copies the tiles into a ring, which fills while the kernel before this one ends.
struct RingFeed {
    static constexpr int warps = 15;
    Ring ring;
    u32 offset, rounds;

    DEVICE RingFeed(const Runs<warps>& runs, u32 warp, u32 memory, u32 bytes)
        : ring(memory, bytes, warps * runs.matrix.tile_bytes),
          offset(warp * runs.matrix.tile_bytes),
          rounds(runs.length) {
        ring.init(warps);
        __syncthreads();
    }

    DEVICE void copy(const Runs<warps>& runs, u32 flight_bytes) const {
        const u32 lane = threadIdx.x % 32, tile_bytes = runs.matrix.tile_bytes;
        const u32 count = runs.count(lane);
        const u8* from = runs.tiles(lane);
        WeightCopier copier(ring, flight_bytes, ring.stage_bytes);
        for (u32 round = 0; round < rounds; ++round, from += tile_bytes) {
            copier.copy(lane * tile_bytes, from, round < count ? tile_bytes : 0);
        }
    }

    template <class Tile, class Use>
    DEVICE void each(u32 count, Use use) {
        const u32 lane = threadIdx.x % 32;
        rounds -= count;
#pragma unroll 1
        while (count-- > 0) {
            Tile tile;
            ring.weights_in().wait(ring.lap);
            tile.load(InShared{ring.address() + offset}, lane);
            use(tile, count);
            if (lane == 0) ring.read().arrive();
            ring.advance();
        }
    }

    // A warp with a shorter run still has to give up each stage.
    DEVICE void skip_rest() {
        for (; rounds > 0; --rounds, ring.advance()) {
            ring.weights_in().wait(ring.lap);
            if (threadIdx.x % 32 == 0) ring.read().arrive();
            __syncwarp();
        }
    }
};
