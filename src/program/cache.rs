//! What a model keeps between steps, and the portable layout of its pages.

use std::ops::Range;

use crate::quant::DType;

/// Cells in a page of a full or window group.
pub const PAGE_CELLS: usize = 32;

/// A page in one group's pool. In a recurrent group a page is one whole state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Layers that need the same cells share a pool and a page table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Full,
    /// A row sees this many cells, its own included.
    Window(usize),
    /// A program has at most one such group.
    Recurrent,
}

impl Group {
    pub fn window(self) -> Option<usize> {
        if let Self::Window(window) = self { Some(window) } else { None }
    }

    /// The first cell that the row in `cell` attends to.
    pub fn first_visible(self, cell: usize) -> usize {
        match self {
            Self::Window(window) => (cell + 1).saturating_sub(window),
            Self::Full | Self::Recurrent => 0,
        }
    }

    /// The pages of a full or window group that computing `cells` reads or writes.
    pub fn pages_for(self, cells: Range<usize>) -> Range<usize> {
        self.first_visible(cells.start) / PAGE_CELLS..cells.end.div_ceil(PAGE_CELLS)
    }
}

/// One attention layer's keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvLayer {
    /// Index into [`CacheSpec::groups`].
    pub group: usize,
    pub kv_heads: usize,
    /// A multiple of 16, at most [`KvLayer::MAX_HEAD_DIM`]; with a quantised cache, a multiple of 32.
    pub head_dim: usize,
    /// A cell is one vector for each head, stored as a key, that serves as the value too.
    pub latent: bool,
    /// The cells that share one entry, a power of two. With more than one the layer is *compressed*: it is latent, has
    /// one head, is in a full group and is always f16. A block's entry is in the page of its last cell.
    pub block: usize,
}

impl KvLayer {
    pub const MAX_HEAD_DIM: usize = 576;

    pub fn new(kv_heads: usize, head_dim: usize) -> Self {
        Self { group: 0, kv_heads, head_dim, latent: false, block: 1 }
    }

    /// One latent for all heads, for each block of so many cells.
    pub fn latent(head_dim: usize, block: usize) -> Self {
        Self { latent: true, block, ..Self::new(1, head_dim) }
    }

    /// The cells of a page that share one of its entries.
    pub fn entry_cells(&self) -> usize {
        self.block.min(PAGE_CELLS)
    }

    pub fn page_entries(&self) -> usize {
        PAGE_CELLS / self.entry_cells()
    }

    /// The types of its keys and of its values.
    pub fn dtypes(&self, types: CacheType) -> [DType; 2] {
        let types = if self.block > 1 { CacheType::F16 } else { types };
        [types.k, if self.latent { types.k } else { types.v }]
    }
}

/// How cached keys and values are stored: each one of [`CacheType::DTYPES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheType {
    pub k: DType,
    pub v: DType,
}

impl CacheType {
    /// The GPU kernels know each by its place here.
    pub const DTYPES: [DType; 4] = [DType::F16, DType::Q8_0, DType::Q4_0, DType::BF16];
    pub const F16: Self = Self { k: DType::F16, v: DType::F16 };

    pub fn number_of(dtype: DType) -> usize {
        Self::DTYPES.iter().position(|&known| known == dtype).expect("only these types are offered for a cache")
    }
}

/// A backend may lay out its pools as it likes, but reads and writes pages in one portable, little-endian form:
///
/// - full or window group: for each of its layers in order, K then V, each `[kv_head][cell][head_dim]`, or for a
///   latent layer K alone, or for a compressed one `[entry][head_dim]`;
/// - recurrent group: each of `states` in order, as f32.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CacheSpec {
    pub groups: Vec<Group>,
    pub layers: Vec<KvLayer>,
    /// The number of floats in each recurrence's state.
    pub states: Vec<usize>,
}

impl CacheSpec {
    pub fn recurrent_group(&self) -> Option<usize> {
        self.groups.iter().position(|&group| group == Group::Recurrent)
    }

    /// Where a layer's K and V lie in a portable page of its group, in bytes.
    pub fn layer_bytes(&self, layer: usize, types: CacheType) -> [Range<usize>; 2] {
        let half =
            |of: &KvLayer, half: usize| of.kv_heads * of.page_entries() * of.dtypes(types)[half].row_bytes(of.head_dim);
        let own = &self.layers[layer];
        let earlier = self.layers[..layer].iter().filter(|other| other.group == own.group);
        let k: usize = earlier.map(|other| half(other, 0) + if other.latent { 0 } else { half(other, 1) }).sum();
        let v = k + half(own, 0);
        [k..v, if own.latent { k..v } else { v..v + half(own, 1) }]
    }

    /// As [`Self::layer_bytes`], with their types, and a latent layer's only once.
    pub fn stored(&self, layer: usize, types: CacheType) -> impl Iterator<Item = (Range<usize>, DType)> + use<> {
        let own = self.layers[layer];
        self.layer_bytes(layer, types).into_iter().zip(own.dtypes(types)).take(if own.latent { 1 } else { 2 })
    }

    /// Where a state lies in a page of the recurrent group, in floats.
    pub fn state_floats(&self, state: usize) -> Range<usize> {
        let start: usize = self.states[..state].iter().sum();
        start..start + self.states[state]
    }

    /// The size of a portable page.
    pub fn page_bytes(&self, group: usize, types: CacheType) -> usize {
        match self.layers.iter().rposition(|layer| layer.group == group) {
            Some(last) => self.layer_bytes(last, types)[1].end,
            None => self.states.iter().sum::<usize>() * size_of::<f32>(),
        }
    }
}
