// The convolution of conv.cuh in a launch of its own. Block x takes a tile. Bound by memory.
//
// module conv: TAPS=8
// module conv_long: TAPS=12
#include "conv.cuh"

KERNEL(128) conv(Convolution c, const Tile* tiles, View out) {
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= c.x.width) return;
    Tile tile = tiles[blockIdx.x];
    Window<TAPS> window(c, tile, channel);
    // Only a span's first tile reads the old state, so it also writes the new one.
    if (tile.rows_before == 0) c.save(tile, channel);
    _Pragma("unroll 8") for (u32 row = tile.first_row; row < tile.first_row + tile.rows; row++)
        out.row(row)[channel] = window.slide(c.x.read(row, channel), c.activation);
}
