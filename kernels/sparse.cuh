// What the kernels of sparse attention share: where a row's cells are, and a compressed layer's entries.
#pragma once
#include "common.cuh"

struct StepRows {
    const u32* words;
    // For each row, the word at which its span's first tile is.
    const u32* first_tiles;

    INLINE const Tile& tile(u32 row) const { return *reinterpret_cast<const Tile*>(words + __ldg(first_tiles + row)); }
    INLINE u32 cell(u32 row) const { return tile(row).first_cell + row - tile(row).first_row; }

    // The page that holds a cell of the row's sequence.
    INLINE u32 page(u32 row, u32 group, u32 cell) const { return words[words[tile(row).tables + group] + cell / PAGE_CELLS]; }
};

// A page holds [entry][dim] of f16. `block` is a power of two.
struct Entries {
    Cells cells;
    u32 group, block;

    INLINE u16* of_cell(const StepRows& step, u32 row, u32 cell, u32 dim) const {
        return reinterpret_cast<u16*>(cells.head(step.page(row, group, cell), 0)) + cell % PAGE_CELLS / block * dim;
    }

    INLINE u16* of_block(const StepRows& step, u32 row, u32 index, u32 dim) const {
        return of_cell(step, row, (index + 1) * block - 1, dim);
    }
};
